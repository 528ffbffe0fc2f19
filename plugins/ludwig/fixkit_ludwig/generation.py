"""Makes Ludwig generate from the prompts that it trains on, and stop at the answer's end."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fixkit_ludwig import notes, seams
from fixkit_ludwig.patching import stock_view
from fixkit_ludwig.rows import NO_ID, Reader, padded, special_ids


def generate(llm: Any, reader: Reader, inputs: Any, mask: Tensor | None) -> Any:
    """Run Ludwig's own ``generate`` on whole prompts, from which it finds nothing to cut."""
    stored, _ = seams.unpack(llm, inputs)
    prompts = [reader.prompt(row) for row in stored.tolist()]
    changes: dict[str, Any] = {"tokenizer": special_ids()}
    if reader.config.collate.enabled:
        # Ludwig's own limit is negative where max_new_tokens is the whole context, its default.
        room = max(llm.max_input_length, llm.context_len // 2)
        if any(len(prompt) > room for prompt in prompts):
            reader.say(notes.NO_ROOM)
        prompts = [reader.end_of(prompt, room) for prompt in prompts]
        changes.update(max_input_length=sys.maxsize, model=_Generator(llm, reader))
    name = llm.config_obj.input_features[0].name
    rows = padded(prompts, NO_ID).to(stored.device)
    return stock_view(llm, **changes).generate({name: rows}, mask)


def aligned_targets(reader: Reader, stored: Tensor, width: int) -> Tensor:
    """Return the targets laid out as generated answers ``[B, width]`` are."""
    rows = [reader.target(row) for row in stored.tolist()]
    reader.say(notes.MISALIGNED)
    return padded(rows, _filler(reader), left=False, width=width).to(stored)


def keep_stops(llm: Any) -> bool:
    """Copy the model's EOS ids into Ludwig's generation config. Return whether it had none."""
    stops = getattr(getattr(llm.model, "generation_config", None), "eos_token_id", None)
    if llm.generation.eos_token_id is not None or stops is None:
        return False
    llm.generation.eos_token_id = copy.copy(stops)
    return True


class _Generator:
    """Stands in for the model, which Ludwig calls with one unpadded prompt at a time."""

    def __init__(self, llm: Any, reader: Reader) -> None:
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
                reader.say(notes.NO_ROOM)
            if 0 not in reader.tokenizer.all_special_ids:
                reader.say(notes.GENERATED_PADDING)
            output.sequences = F.pad(output.sequences, (0, gap), value=_filler(reader))
        return output


def _filler(reader: Reader) -> int:
    """Return an id that decoding skips: 0, as in Ludwig, if that is one."""
    eos = reader.tokenizer.eos_token_id
    return 0 if eos is None or 0 in reader.tokenizer.all_special_ids else int(eos)
