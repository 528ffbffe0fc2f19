"""Runs one forward and backward pass on fake tensors, and returns its memory over time."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from fixkit.commands.plan.clone import fake_copy
from fixkit.commands.plan.kernels import cuda_kernels
from fixkit.commands.plan.models import quietly
from fixkit.commands.plan.recorder import ACTIVATIONS, GRADIENTS, LOGITS, Event, Recorder
from fixkit.commands.plan.repeats import expand, find_repeats
from fixkit.fixes.loss.deferred.install import find_heads


@dataclass(frozen=True, kw_only=True)
class Step:
    """What a trace depends on, besides the models.

    Attributes:
        autocast: The dtype to autocast to, if any.
        trainable: A dtype that the trainable parameters get first, if any.
    """

    batch: int
    length: int
    device: str = "cuda"
    autocast: torch.dtype | None = None
    trainable: torch.dtype | None = None


@dataclass(frozen=True)
class Head:
    """A call of an output head, with a meta tensor for its weight and the dtype of its logits."""

    tokens: int
    weight: Tensor
    dtype: torch.dtype


@dataclass(frozen=True)
class Trace:
    """The memory of a step, weights aside.

    Attributes:
        live: Bytes ``[moments, kinds]``, with the kinds of the recorder.
        loss: The moment at which the forward pass ends.
        heads: The model's head and then the teacher's, as far as they are linear and were called.
    """

    live: NDArray[np.float64]
    loss: int
    heads: list[Head]


def trace(model: nn.Module, step: Step, teacher: nn.Module | None = None) -> Trace:
    """Trace a step of ``model``, which is not changed. Raises whatever the model raises."""
    with contextlib.suppress(Exception):  # If the short cut is not the cause, it comes again.
        return trace_blocks(model, step, teacher, every=False)
    return trace_blocks(model, step, teacher, every=True)


def trace_blocks(model: nn.Module, step: Step, teacher: nn.Module | None, *, every: bool) -> Trace:
    """Trace every block, or else only three of each run of like ones."""
    kernels = cuda_kernels() if step.device == "cuda" else contextlib.nullcontext()
    with quietly(), FakeTensorMode(), kernels, torch.enable_grad():
        models = [fake_copy(model, step.trainable)]
        models += [] if teacher is None else [fake_copy(teacher).eval()]
        recorder = Recorder([t for each in models for t in (*each.parameters(), *each.buffers())])
        repeats = [] if every else [r for each in models for r in find_repeats(each, recorder)]
        heads: list[Head] = []
        for each in models:
            _watch_head(each, recorder, heads)
        trainable = [parameter for parameter in models[0].parameters() if parameter.requires_grad]
        for parameter in trainable:
            _watch_gradient(parameter, recorder)
        with recorder:
            with torch.autocast("cpu", step.autocast, enabled=step.autocast is not None):
                loss = _loss(step, recorder, *models)
                mark = len(recorder.events) - 1
            recorder.gradient_shapes = {tuple(sorted(p.shape)) for p in trainable}
            loss.backward()
        live, mark = expand(list(recorder.events), repeats, mark)
    meta = [Head(h.tokens, _on_meta(h.weight), h.dtype) for h in heads]
    return Trace(live, mark, meta)


def _loss(
    step: Step, recorder: Recorder, model: nn.Module, teacher: nn.Module | None = None
) -> Tensor:
    """The model's own loss on a padded batch, plus a distillation loss as people write it."""
    ids = torch.empty(step.batch, step.length, dtype=torch.long, device="cpu")
    batch = {"input_ids": ids, "attention_mask": torch.empty_like(ids), "labels": ids}
    output = model(**batch)
    loss: Tensor = output.loss
    if teacher is None:
        return loss
    recorder.kind = ACTIVATIONS
    with torch.no_grad():
        theirs = teacher(**batch).logits
    recorder.kind = LOGITS
    shared = min(theirs.shape[-1], output.logits.shape[-1])
    target = F.softmax(theirs[..., :shared] / 2, dim=-1)
    predicted = F.log_softmax(output.logits[..., :shared] / 2, dim=-1)
    mask = (ids >= 0).unsqueeze(-1)
    return loss + (F.kl_div(predicted, target, reduction="none") * mask).sum() / mask.sum()


def _watch_head(model: nn.Module, recorder: Recorder, heads: list[Head]) -> None:
    """Count as logits all that is made between the head's call and the gradient of its result."""

    def before(head: nn.Module, args: Any) -> None:
        recorder.kind = LOGITS

    def after(head: nn.Module, args: Any, logits: Tensor) -> None:
        if isinstance(head, nn.Linear):
            heads.append(Head(logits.shape[:-1].numel(), head.weight, logits.dtype))
        if logits.requires_grad:
            logits.register_hook(lambda _: setattr(recorder, "kind", ACTIVATIONS))

    for head in find_heads(model, None).values():
        head.register_forward_pre_hook(before)
        head.register_forward_hook(after)


def _watch_gradient(parameter: Tensor, recorder: Recorder) -> None:
    """Count a finished gradient apart, since it may be sharded or added to an earlier one."""
    releases = []

    def arrive(gradient: Tensor) -> None:
        releases.append(recorder.release_of(gradient))
        recorder.paused = True

    def move(parameter: Tensor) -> None:
        parameter.grad, recorder.paused = None, False
        releases.pop()()
        recorder.events.append(Event(GRADIENTS, parameter.numel() * parameter.element_size()))

    # Under a dispatch mode, older torch copies a gradient, or holds on to it, where it would
    # otherwise just keep it as ``grad``.
    parameter.register_hook(arrive)
    parameter.register_post_accumulate_grad_hook(move)


def _on_meta(weight: Tensor) -> Tensor:
    empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return empty.requires_grad_(weight.requires_grad)
