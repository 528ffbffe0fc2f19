"""Makes Ludwig generate from the prompts that it trains on, and stop at the end of the response."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fixkit_ludwig import findings, private_api
from fixkit_ludwig.patching import unpatched_view
from fixkit_ludwig.token_ids import NO_ID, Ids, SampleReader, pad_ids, special_ids


def generate(llm: Any, reader: SampleReader, inputs: Any, mask: Tensor | None) -> Any:
    """Run Ludwig's own ``generate``, on prompts in which it finds no special id to cut at."""
    stored, _ = private_api.unpack(llm, inputs)
    prompts = read_prompts(llm, reader, inputs)
    changes: dict[str, Any] = {"tokenizer": special_ids()}
    if reader.fix_collate:
        changes.update(max_input_length=sys.maxsize, model=_ModelProxy(llm, reader))
    name = llm.config_obj.input_features[0].name
    input_ids = pad_ids(prompts, NO_ID).to(stored.device)
    return unpatched_view(llm, **changes).generate({name: input_ids}, mask)


def read_prompts(llm: Any, reader: SampleReader, inputs: Any) -> list[Ids]:
    """Return the prompts to generate from, and report how they differ from Ludwig's."""
    stored, _ = private_api.unpack(llm, inputs)
    prompts = [reader.prompt(ids) for ids in stored.tolist()]
    if not reader.fix_collate:
        return prompts
    # Ludwig's own limit is negative where max_new_tokens is the whole context, its default.
    limit = llm.max_input_length
    room = max(limit, llm.context_len // 2)
    if any(len(prompt) > room for prompt in prompts):
        reader.notify(findings.NO_ROOM_TO_GENERATE)
    kept = [reader.truncate_prompt(prompt, room) for prompt in prompts]
    if kept != [prompt[-limit:] if len(prompt) > limit else prompt for prompt in prompts]:
        reader.notify(findings.CUT_TO_GENERATE)
    return kept


def check_padding(llm: Any, reader: SampleReader, outputs: Any) -> None:
    """Report it if Ludwig's own ``generate`` has padded a response with an ordinary token."""
    is_text = llm.output_feature_type == "text" and 0 not in reader.tokenizer.all_special_ids
    if is_text and reader.fix_collate and any(ids[-1] == 0 for ids in outputs["predictions"]):
        reader.notify(findings.GENERATED_PADDING)


def aligned_labels(reader: SampleReader, stored: Tensor, width: int) -> Tensor:
    """Return the labels ``[B, width]``, padded on the right as generated responses are."""
    labels = [reader.labels(ids) for ids in stored.tolist()]
    return pad_ids(labels, _padding_id(reader), left=False, width=width).to(stored)


def eos_ids_to_lose(llm: Any) -> Any:
    """Return the model's EOS ids if Ludwig's generation config, which replaces it, has none."""
    eos_ids = getattr(getattr(llm.model, "generation_config", None), "eos_token_id", None)
    return copy.copy(eos_ids) if llm.generation.eos_token_id is None else None


class _ModelProxy:
    """A proxy for the model, which Ludwig calls with one unpadded prompt at a time."""

    def __init__(self, llm: Any, reader: SampleReader) -> None:
        self._llm = llm
        self._reader = reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._llm.model, name)

    def generate(self, *, input_ids: Tensor, generation_config: Any, **options: Any) -> Any:
        llm, reader, length = self._llm, self._reader, input_ids.shape[1]
        if options.get("attention_mask") is None:  # transformers would mask each pad token.
            options["attention_mask"] = torch.ones_like(input_ids, dtype=torch.int64)
        room = llm.context_len - length
        if llm.max_new_tokens > room:
            generation_config = copy.deepcopy(generation_config)
            generation_config.max_new_tokens = room
        output = llm.model.generate(
            input_ids=input_ids, generation_config=generation_config, **options
        )
        new = output.sequences.shape[1] - length
        if (gap := llm.max_new_tokens - new) > 0:
            if new == room:
                reader.notify(findings.NO_ROOM_TO_GENERATE)
            if 0 not in reader.tokenizer.all_special_ids:
                reader.notify(findings.GENERATED_PADDING)
            output.sequences = F.pad(output.sequences, (0, gap), value=_padding_id(reader))
        return output


def _padding_id(reader: SampleReader) -> int:
    """Return an id that decoding skips: 0, as in Ludwig, if that is one."""
    eos = reader.tokenizer.eos_token_id
    return 0 if eos is None or 0 in reader.tokenizer.all_special_ids else int(eos)
