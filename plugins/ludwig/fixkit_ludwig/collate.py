"""Builds the batch that the model receives: prompt and response joined, with mask and labels."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from ludwig.utils.llm_utils import generate_merged_ids
from torch import Tensor
from torch.utils.data import DataLoader

from fixkit import Collator, Finding, Run, Session
from fixkit.adapting import safety_net
from fixkit_ludwig import findings, private_api
from fixkit_ludwig.modes import Gate
from fixkit_ludwig.patching import unpatched_view
from fixkit_ludwig.token_ids import IGNORE_INDEX, Ids, SampleReader, pad_ids, special_ids

Batch = dict[str, Tensor]

_NOT_PROBED = "could not be run"


@dataclass(frozen=True)
class Collation:
    """A ``collate_fn``, and what whole samples would change, or do change, when it pads."""

    collate_fn: Callable[[Any], Any]
    if_padded: tuple[Finding, ...]

    def __call__(self, reader: SampleReader, prompts: Tensor, targets: Tensor, limit: int) -> Batch:
        """Return the batch for Ludwig's stored ``prompts`` ``[B, P]`` and ``targets`` ``[B, T]``.

        It has at most ``limit`` tokens for each sample.
        """
        batch = dict(self.collate_fn(self.samples(reader, prompts, targets, limit)))
        return {
            key: value.to(prompts.device) if isinstance(value, Tensor) else value
            for key, value in batch.items()
        }

    def samples(
        self, reader: SampleReader, prompts: Tensor, targets: Tensor, limit: int
    ) -> list[dict[str, Ids]]:
        """Return the samples of that batch, and report how they differ from Ludwig's."""
        samples = []
        for stored_prompt, stored_target in zip(prompts.tolist(), targets.tolist(), strict=True):
            prompt, labels = reader.prompt(stored_prompt), reader.labels(stored_target)
            if reader.fix_collate:
                prompt, labels = reader.truncate(prompt, labels, limit)
            ignored = [IGNORE_INDEX] * len(prompt)
            samples.append({"input_ids": prompt + labels, "labels": ignored + labels})
        if reader.fix_collate and len({len(sample["input_ids"]) for sample in samples}) > 1:
            for finding in self.if_padded:
                reader.notify(finding)
        return samples


def make_collation(session: Session, run: Run, llm: Any, stored_pad: int, gate: Gate) -> Collation:
    """Choose a collator, and pass it through ``fixkit_wrap_collator``."""
    collate_fn: Any = _LudwigCollator(llm, stored_pad)
    if_padded: tuple[Finding, ...] = ()
    if run.config.collate.enabled:
        if gate.is_open:
            collate_fn, if_padded = _fixkit_collator(run, gate)
        else:
            with safety_net(run.report.add, "collate", "the check of left padding"):
                _, if_padded = _fixkit_collator(run, gate)
        if_padded = if_padded if stored_pad == 0 else (findings.UNMASKED_PADDING, *if_padded)
    no_data: Any = []
    loader: DataLoader[Any] = DataLoader(no_data, collate_fn=collate_fn)
    session.wrap_loader(run, loader)
    return Collation(loader.collate_fn, if_padded)


def _fixkit_collator(run: Run, gate: Gate) -> tuple[Any, tuple[Finding, ...]]:
    """Pad on the left, as Ludwig does, unless that is shown to change the model's output."""
    ids = {name: getattr(run.tokenizer, name) for name in ("pad_token_id", "eos_token_id")}
    # The Collator runs the model under no_grad. Autocast would cache those casts for training.
    with torch.autocast(next(run.model.parameters()).device.type, enabled=False):
        left = Collator(SimpleNamespace(**ids, padding_side="left"), model=run.model)
    with warnings.catch_warnings(record=True) as reasons:
        warnings.simplefilter("always")  # It says why, if it falls back to right padding.
        batch = left([{"input_ids": [0]}, {"input_ids": [0, 0]}])
    if "attention_mask" in batch and batch["attention_mask"][0].tolist() == [0, 1]:
        return left, (findings.SHIFTED_POSITIONS,) if "position_ids" in batch else ()
    right = Collator(SimpleNamespace(**ids), model=run.model)
    if not any(_NOT_PROBED in str(reason.message) for reason in reasons):
        return right, (findings.RIGHT_PADDING,)
    # Right padding is exact for any causal model, as a rescue must be.
    return right if gate.ludwig_fails else functools.partial(_pad_left, ids["pad_token_id"]), ()


def _pad_left(pad: int | None, samples: list[dict[str, Ids]]) -> Batch:
    ids = [sample["input_ids"] for sample in samples]
    return {
        "input_ids": pad_ids(ids, pad or 0),
        "attention_mask": pad_ids([[1] * len(one) for one in ids], 0),
        "labels": pad_ids([sample["labels"] for sample in samples], IGNORE_INDEX),
    }


class _LudwigCollator:
    """Truncates, pads and finds the labels with Ludwig's own functions."""

    def __init__(self, llm: Any, pad: int) -> None:
        self._llm = weakref.ref(llm)
        self._pad = pad

    def __call__(self, samples: list[dict[str, Ids]]) -> Batch:
        llm: Any = self._llm()
        eos = llm.tokenizer.eos_token_id
        prompts, responses = [], []
        for sample in samples:
            ids, start = sample["input_ids"], sample["labels"].count(IGNORE_INDEX)
            prompts.append(ids[:start])
            responses.append(ids[start : None if eos is None else -1])  # Ludwig adds the EOS.
        targets, tokenizer = pad_ids(responses, self._pad), special_ids(self._pad, eos=eos)
        input_ids, mask = generate_merged_ids(
            pad_ids(prompts, self._pad), targets, tokenizer, llm.global_max_sequence_length
        )
        view = unpatched_view(llm, tokenizer=tokenizer, model_inputs=input_ids)
        labels = private_api.search_labels(view, llm.config_obj.output_features[0].name, targets)
        return {"input_ids": input_ids, "attention_mask": mask, "labels": labels}
