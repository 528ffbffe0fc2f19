"""Checks deferred logits and the three loss functions against plain torch in fp32."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fixkit.commands.selftest.devices import release_memory, supports, triton_launches
from fixkit.commands.selftest.heads import LOSS_SCALE, Inputs, Shape, error_limits, largest_shape
from fixkit.commands.selftest.results import (
    Check,
    Result,
    Skipped,
    Tensors,
    dtype_name,
    judge,
    plain_torch,
    relative_errors,
    why_not_fixed,
)
from fixkit.fixes.loss.functional import linear_cross_entropy, linear_kl_div, linear_log_probs

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# More tokens than the hidden size, even without the ignored ones. A quarter of them is fewer.
_TOKENS = 5120
_TEMPERATURE, _SOFTCAP, _SMOOTHING, _Z_LOSS = 2.0, 15.0, 0.1, 1e-2

Loss = Callable[..., Tensor]


def _own_loss(x: Inputs) -> Tensor:
    logits = x.head(x.hidden).float()
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), x.labels[:, 1:].flatten())


def loss_of_each_sample(x: Inputs) -> Tensor:
    """Return the mean of several losses on the same logits."""
    logits = x.head(x.hidden)
    losses = [F.cross_entropy(logits[i].float(), labels) for i, labels in enumerate(x.labels)]
    return torch.stack(losses).mean()


def cross_entropy(x: Inputs) -> Tensor:
    """Return the loss as most scripts write it."""
    return F.cross_entropy(x.head(x.hidden).flatten(0, 1).float(), x.labels.flatten())


def _with_options(x: Inputs) -> Tensor:
    logits = _SOFTCAP * torch.tanh(x.head(x.hidden).flatten(0, 1).float() / _SOFTCAP)
    labels = x.labels.flatten()
    penalty = logits.logsumexp(-1)[labels >= 0].square().mean()
    return F.cross_entropy(logits, labels, label_smoothing=_SMOOTHING) + _Z_LOSS * penalty


def _log_probs(x: Inputs) -> Tensor:
    log_probs = F.log_softmax(x.head(x.hidden).float(), -1)
    return log_probs.gather(-1, x.labels.clamp(min=0).unsqueeze(-1)).squeeze(-1) * (x.labels >= 0)


def _kl_div(x: Inputs, teacher: Inputs) -> Tensor:
    student = F.log_softmax(x.head(x.hidden).float() / _TEMPERATURE, -1)
    with torch.no_grad():
        probs = F.softmax(teacher.head(teacher.hidden).float() / _TEMPERATURE, -1)
    mask = (x.labels >= 0).unsqueeze(-1)
    terms = F.kl_div(student, probs, reduction="none") * mask
    return terms.sum() / mask.sum() * _TEMPERATURE**2


def _our_cross_entropy(x: Inputs) -> Tensor:
    return linear_cross_entropy(x.hidden, x.head.weight, x.labels)


def _ours_with_options(x: Inputs) -> Tensor:
    return linear_cross_entropy(
        x.hidden,
        x.head.weight,
        x.labels,
        bias=x.head.bias,
        softcap=_SOFTCAP,
        label_smoothing=_SMOOTHING,
        z_loss=_Z_LOSS,
        chunk_tokens=x.labels.numel() // 5,
    )


def _our_log_probs(x: Inputs) -> Tensor:
    return linear_log_probs(x.hidden, x.head.weight, x.labels)


def _our_kl_div(x: Inputs, teacher: Inputs) -> Tensor:
    tensors = (x.hidden, x.head.weight, teacher.hidden, teacher.head.weight)
    return linear_kl_div(*tensors, mask=x.labels >= 0, temperature=_TEMPERATURE)


@dataclass(frozen=True)
class _Case:
    """A loss in plain torch, and how fixkit computes it. The shape decides which way it takes.

    Attributes:
        ours: The call of a fixkit function. None runs the plain code on deferred logits.
        short: Whether there are fewer tokens than the hidden size.
        long: Whether there are ten times as many.
        odd: Whether the head has a bias, and a vocabulary that is no multiple of anything.
        autocast: Whether the tensors are fp32, and half precision comes from autocast.
    """

    name: str
    plain: Loss
    ours: Loss | None = None
    teacher: bool = False
    frozen: bool = False
    short: bool = False
    long: bool = False
    odd: bool = False
    autocast: bool = False


_CASES = (
    _Case("deferred cross-entropy", _own_loss),
    _Case("deferred, autocast", _own_loss, autocast=True),
    _Case("deferred, frozen head", _own_loss, frozen=True),
    _Case("deferred, four losses", loss_of_each_sample),
    _Case("deferred KL", _kl_div, teacher=True),
    _Case("linear_cross_entropy, short", cross_entropy, _our_cross_entropy, short=True),
    _Case("linear_cross_entropy, long", cross_entropy, _our_cross_entropy, long=True),
    _Case("linear_cross_entropy, options", _with_options, _ours_with_options, odd=True),
    _Case("linear_log_probs", _log_probs, _our_log_probs),
    _Case("linear_kl_div", _kl_div, _our_kl_div, teacher=True),
)


def shape_of_checks(device: torch.device) -> Shape:
    """Return the size at which the losses are checked."""
    return largest_shape(
        _TOKENS,
        device,
        least_divisor=32 if device.type == "cpu" else 1,
        most_seconds={dtype: 0.6 for dtype in DTYPES if supports(device, dtype)},
        # In fp32: a KL's weights and gradients, and the copies that plain torch makes of logits.
        bytes_needed=lambda shape: 4 * shape.vocabulary * (7 * shape.hidden + 9 * shape.tokens),
    )


def loss_checks(device: torch.device, shape: Shape) -> Iterator[Check]:
    """Yield each case in each dtype."""
    for case in _CASES:
        for dtype in DTYPES[1:] if case.autocast else DTYPES:
            run = functools.partial(_check, case, device, dtype, shape)
            yield Check("loss", f"{case.name}, {dtype_name(dtype)}", run)


def _check(case: _Case, device: torch.device, dtype: torch.dtype, shape: Shape) -> Result:
    if not supports(device, dtype):
        raise Skipped(f"The device has no {dtype_name(dtype)} matmuls.")
    release_memory(device)
    autocast = dtype if case.autocast else None
    with plain_torch():
        inputs = _inputs(case, device, torch.float32 if autocast else dtype, shape)
        expected = _step(case.plain, [x.in_fp32() for x in inputs])
        plain = relative_errors(_step(case.plain, inputs, autocast), expected)

    loss, idle = case.ours or case.plain, ""
    if case.ours is None:
        inputs, idle = _deferred(inputs, functools.partial(_step, loss, autocast=autocast))
    else:
        _step(loss, inputs, autocast)
    with triton_launches() as launches:
        errors = relative_errors(_step(loss, inputs, autocast), expected)
    result = judge(errors, error_limits(expected, plain, dtype))
    if idle and not result.failed:
        raise Skipped(idle)
    return dataclasses.replace(result, triton=bool(launches))


def _deferred(
    inputs: list[Inputs], step: Callable[[list[Inputs]], Tensors]
) -> tuple[list[Inputs], str]:
    """Apply fixkit and take a step. Return the new inputs, and why they are not chunked, if so.

    The logits of a scaled-down head may be too small to be deferred without ``chunk_tokens``.
    """
    for chunk_tokens in (None, inputs[0].labels.numel() // 5):
        fixed, reports = zip(*(x.with_fixkit(chunk_tokens) for x in inputs), strict=True)
        step(list(fixed))
        if not (idle := why_not_fixed(reports[0], "loss")):
            break
    return list(fixed), idle


def _inputs(case: _Case, device: torch.device, dtype: torch.dtype, shape: Shape) -> list[Inputs]:
    """Return the student's, and the teacher's if there is one."""
    tokens = shape.tokens // 4 if case.short else shape.tokens
    hidden = shape.hidden // 8 if case.long else shape.hidden
    shape = Shape(tokens, hidden, shape.vocabulary + case.odd)
    x = Inputs.random(shape, device, dtype, bias=case.odd)
    x.head.requires_grad_(not case.frozen)
    for index, labels in enumerate(x.labels):  # Prompts of different lengths.
        labels[: 1 + index * len(labels) // 16] = -100
    if not case.teacher:
        return [x]
    teacher = Inputs.random(dataclasses.replace(shape, hidden=shape.hidden // 2), device, dtype)
    teacher.head.requires_grad_(False)
    teacher.hidden.requires_grad_(False)
    return [x, teacher]


def _step(loss: Loss, inputs: list[Inputs], autocast: torch.dtype | None = None) -> Tensors:
    """Return the loss and its gradients. Per-token values get uneven weights."""
    device = inputs[0].hidden.device
    with torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext():
        value = loss(*inputs)
    weights = torch.linspace(1.0, 0.25, value.numel()).view(value.shape).to(device)
    torch.autograd.backward((value * weights).mean() * LOSS_SCALE)
    return {"loss": value.detach(), **inputs[0].take_gradients()}
