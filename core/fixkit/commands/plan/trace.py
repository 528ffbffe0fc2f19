"""Runs one forward and backward pass on fake tensors, and returns its memory over time."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

from fixkit.commands.meta_model import quietly
from fixkit.commands.plan.cuda_kernels import cuda_kernels
from fixkit.commands.plan.recorder import ACTIVATIONS, GRADIENTS, LOGITS, Event, Recorder
from fixkit.commands.plan.repeated_blocks import expand, skip_repeated_blocks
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
    with contextlib.suppress(Exception):  # If skipping blocks is not the cause, it recurs.
        return trace_blocks(model, step, teacher, every=False)
    return trace_blocks(model, step, teacher, every=True)


def trace_blocks(model: nn.Module, step: Step, teacher: nn.Module | None, *, every: bool) -> Trace:
    """Trace every block, or else only three of each sequence of identical ones."""
    kernels = cuda_kernels() if step.device == "cuda" else contextlib.nullcontext()
    with quietly(), FakeTensorMode(), kernels, torch.enable_grad():
        models = [_fake_copy(model, step.trainable)]
        models += [] if teacher is None else [_fake_copy(teacher).eval()]
        recorder = Recorder([t for each in models for t in (*each.parameters(), *each.buffers())])
        repeats = (
            [] if every else [r for each in models for r in skip_repeated_blocks(each, recorder)]
        )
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
    meta = [Head(h.tokens, _meta_weight(h.weight), h.dtype) for h in heads]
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
        teacher_logits = teacher(**batch).logits
    recorder.kind = LOGITS
    vocab = min(teacher_logits.shape[-1], output.logits.shape[-1])
    teacher_probs = F.softmax(teacher_logits[..., :vocab] / 2, dim=-1)
    log_probs = F.log_softmax(output.logits[..., :vocab] / 2, dim=-1)
    mask = (ids >= 0).unsqueeze(-1)
    return loss + (F.kl_div(log_probs, teacher_probs, reduction="none") * mask).sum() / mask.sum()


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

    def before_accumulate(gradient: Tensor) -> None:
        releases.append(recorder.release_of(gradient))
        recorder.paused = True

    def after_accumulate(parameter: Tensor) -> None:
        parameter.grad, recorder.paused = None, False
        releases.pop()()
        recorder.events.append(Event(GRADIENTS, parameter.numel() * parameter.element_size()))

    # Under a dispatch mode, older torch copies a gradient, or holds on to it, where it would
    # otherwise just keep it as ``grad``.
    parameter.register_hook(before_accumulate)
    parameter.register_post_accumulate_grad_hook(after_accumulate)


def _meta_weight(weight: Tensor) -> Tensor:
    empty = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return empty.requires_grad_(weight.requires_grad)


def _fake_copy(model: nn.Module, trainable: torch.dtype | None = None) -> nn.Module:
    """Copy ``model`` with fake tensors and no hooks. Call it in a ``FakeTensorMode``.

    The model may be on any device, and is not changed. ``trainable`` is a dtype to give the
    parameters that take a gradient.
    """
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor | nn.Module):
            return value
        if id(value) not in copies:
            if isinstance(value, Tensor):
                copies[id(value)] = _fake(value, trainable)
            else:
                copies[id(value)] = object.__new__(type(value))
                fill(copies[id(value)], value)
        return copies[id(value)]

    def fill(new: nn.Module, old: nn.Module) -> None:
        for name, value in vars(old).items():
            if name in ("_parameters", "_buffers", "_modules"):
                vars(new)[name] = {key: copy(item) for key, item in value.items()}
            elif "hooks" in name and isinstance(value, dict):
                vars(new)[name] = OrderedDict()
            elif name not in ("forward", "_compiled_call_impl"):  # These would run the original.
                vars(new)[name] = copy(value)

    result: nn.Module = copy(model)
    return result


def _fake(tensor: Tensor, trainable: torch.dtype | None) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    dtype = trainable if trainable and tensor.requires_grad else tensor.dtype
    return nn.Parameter(torch.empty(tensor.shape, dtype=dtype, device="cpu"), tensor.requires_grad)
