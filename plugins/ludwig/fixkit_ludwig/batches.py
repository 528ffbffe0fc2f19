"""Builds the batch that the model receives: prompt and target in one row, with mask and labels."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from ludwig.utils.llm_utils import generate_merged_ids
from torch import Tensor
from torch.utils.data import DataLoader

from fixkit import Collator, Finding, Run, Session
from fixkit_ludwig import notes, seams
from fixkit_ludwig.patching import stock_view
from fixkit_ludwig.rows import Reader, padded, special_ids

IGNORED = -100

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Collation:
    """The collate fix's function, and what to report if it has to pad."""

    collate: Callable[[Any], Any]
    if_padded: Finding | None


def make_collation(session: Session, run: Run) -> Collation:
    """Return what pads the batches: on the left, as Ludwig does, if the model allows."""
    collator, finding = _collator(run) if run.config.collate.enabled else (None, None)
    nothing: Any = []
    loader: DataLoader[Any] = DataLoader(nothing, collate_fn=collator)
    session.wrap_loader(run, loader)
    return Collation(loader.collate_fn, finding)


def _collator(run: Run) -> tuple[Any, Finding | None]:
    ids = {name: getattr(run.tokenizer, name) for name in ("pad_token_id", "eos_token_id")}
    # The Collator runs the model. Casts that autocast cached then would take no gradient.
    with torch.autocast(next(run.model.parameters()).device.type, enabled=False):
        left = Collator(SimpleNamespace(**ids, padding_side="left"), model=run.model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns if it turns to the right, which is no fault.
        sample = left([{"input_ids": [0]}, {"input_ids": [0, 0]}])
    if "attention_mask" in sample and sample["attention_mask"][0].tolist() == [0, 1]:
        return left, notes.SHIFTED if "position_ids" in sample else None
    return Collator(SimpleNamespace(**ids), model=run.model), notes.ON_THE_RIGHT


def whole(reader: Reader, how: Collation, prompts: Tensor, targets: Tensor, limit: int) -> Batch:
    """Return the batch of the stored ``prompts`` and ``targets``, ``limit`` tokens wide at most."""
    samples = []
    for first, second in zip(prompts.tolist(), targets.tolist(), strict=True):
        prompt, target = reader.fit(reader.prompt(first), reader.target(second), limit)
        samples.append({"input_ids": prompt + target, "labels": [IGNORED] * len(prompt) + target})
    batch = dict(how.collate(samples))
    if len({len(sample["input_ids"]) for sample in samples}) > 1:
        if reader.frame.pad != 0:
            reader.say(notes.UNMASKED)
        if how.if_padded is not None:
            reader.say(how.if_padded)
    return {
        key: value.to(prompts.device) if isinstance(value, Tensor) else value
        for key, value in batch.items()
    }


def as_ludwig_does(llm: Any, reader: Reader, prompts: Tensor, targets: Tensor) -> Batch:
    """Return the batch with the collate fix off."""
    pad, device = reader.frame.pad, prompts.device
    prompts = padded([reader.prompt(row) for row in prompts.tolist()], pad).to(device)
    targets = padded([reader.answer(row) for row in targets.tolist()], pad).to(device)
    tokenizer = special_ids(pad, eos=reader.tokenizer.eos_token_id)
    ids, mask = generate_merged_ids(prompts, targets, tokenizer, llm.global_max_sequence_length)
    view = stock_view(llm, tokenizer=tokenizer, model_inputs=ids)
    labels = seams.stock_labels(view, llm.config_obj.output_features[0].name, targets)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}
