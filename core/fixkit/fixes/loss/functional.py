"""Losses of a linear head that never hold its ``[tokens, vocabulary]`` logits.

None of them shifts the labels. All follow autocast, sum in fp32 and return at least fp32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args

import torch
from torch import Tensor

from fixkit.common.loss_graph import mark_cross_entropy
from fixkit.errors import FixkitError
from fixkit.fixes.loss import checks
from fixkit.fixes.loss.autograd import run_job
from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyStep, mean_factor
from fixkit.fixes.loss.chunked.divergence import Direction, DivergenceStep
from fixkit.fixes.loss.chunked.fused import fastest
from fixkit.fixes.loss.chunked.linear import Head, Linear, wide
from fixkit.fixes.loss.chunked.sizes import chunk_rows
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.job import Job, rows_where

Reduction = Literal["mean", "sum", "none"]
Function = TypeVar("Function", bound=Callable[..., Any])

_ONE_A_TOKEN = "one entry for each token of hidden"


def uncompiled(function: Function) -> Function:
    """Keep ``torch.compile`` out of a function: its shapes depend on the data."""
    return cast(Function, torch.compiler.disable(function))


@uncompiled
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    scale: float = 1.0,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    class_weights: Tensor | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """``F.cross_entropy(F.linear(hidden, weight, bias), labels)``, in chunks of tokens.

    Args:
        hidden: ``[..., H]``.
        weight: ``[V, H]``.
        labels: ``[...]``, token ids.
        bias: ``[V]``.
        ignore_index: The label of the tokens that do not count. They cost no matmul.
        reduction: ``mean`` over the tokens that count (zero if none does), ``sum`` or ``none``.
        scale: Multiplies the logits.
        softcap: After that, turns them into ``softcap * tanh(logits / softcap)``.
        label_smoothing: As in ``F.cross_entropy``.
        z_loss: Adds this times ``logsumexp(logits) ** 2`` to each token's loss.
        class_weights: ``[V]``, as ``weight`` in ``F.cross_entropy``. It weighs the z-loss too.
        chunk_tokens: Tokens in a chunk. By default it is chosen from device and shape.

    Returns:
        A scalar, or ``[...]`` with zeros at the ignored tokens.
    """
    linear = checks.checked_linear(hidden, weight, bias)
    checks.check_choice("reduction", reduction, get_args(Reduction))
    checks.check_numbers(
        positive={"softcap": softcap},
        finite={"scale": scale, "z_loss": z_loss, "label_smoothing": label_smoothing},
    )
    if not 0 <= label_smoothing <= 1:
        raise FixkitError(f"label_smoothing is {label_smoothing}. It must be from 0 to 1.")
    checks.check_shape("labels", labels, hidden.shape[:-1], _ONE_A_TOKEN)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise FixkitError(f"labels has dtype {labels.dtype}. It must hold integer token ids.")
    if class_weights is not None:
        checks.check_shape("class_weights", class_weights, [linear.width], "one for each class")
        if class_weights.requires_grad:
            raise FixkitError("class_weights takes no gradient. Pass class_weights.detach().")
        class_weights = class_weights.to(linear.device, wide(linear.dtype), copy=True)

    labels = labels.to(linear.device, torch.int64, copy=True).reshape(-1)
    keep = checks.kept_labels(labels, linear.width, ignore_index)
    heads = [Head(linear, linear.width)]
    transform = Transform.of(scale, softcap)
    step = CrossEntropyStep(labels, transform, label_smoothing, z_loss, class_weights)
    chunk = _chunk(chunk_tokens, linear)
    job = Job(heads, fastest(step, heads), linear.tokens, chunk, rows_where(keep))
    factor = mean_factor(labels, keep, class_weights, linear.dtype) if reduction == "mean" else None
    result = run_job(job, total=reduction != "none", factor=factor)[0]
    mark_cross_entropy(result, labels, keep, linear.width, class_weights, factor)
    return result.reshape(hidden.shape[:-1]) if reduction == "none" else result


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    scale: float = 1.0,
    softcap: float | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """Return the log-probability of each label, ``[...]``, with zeros at the ignored tokens.

    The arguments are those of ``linear_cross_entropy``.
    """
    return 0.0 - linear_cross_entropy(
        hidden,
        weight,
        labels,
        bias=bias,
        ignore_index=ignore_index,
        reduction="none",
        scale=scale,
        softcap=softcap,
        chunk_tokens=chunk_tokens,
    )


@uncompiled
def linear_kl_div(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    direction: Direction = "forward",
    beta: float = 0.5,
    reduction: Reduction = "mean",
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    scale: float = 1.0,
    teacher_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    tokenizers: tuple[checks.Vocabulary, checks.Vocabulary] | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """The divergence of a student from a teacher, times ``temperature ** 2``, in chunks of tokens.

    The teacher takes no gradient. Bias, scale, soft cap, reduction and chunk size are as in
    ``linear_cross_entropy``.

    Args:
        hidden: ``[..., H]``.
        weight: ``[V, H]``.
        teacher_hidden: ``[..., H']``.
        teacher_weight: ``[V', H']``.
        mask: ``[...]``, true or 1 at the tokens that count. The others cost no matmul.
        temperature: Divides both models' logits, after scale and soft cap.
        direction: ``forward`` is KL(teacher || student) and ``reverse`` KL(student || teacher).
            ``js`` is ``beta * KL(teacher || m) + (1 - beta) * KL(student || m)``, where
            ``m = beta * teacher + (1 - beta) * student``.
        beta: For ``js``, strictly between 0 and 1.
        vocab_size: Compare only the ids below this. By default, all that both heads have.
        tokenizers: The student's and the teacher's. Only the ids that both have are compared, and
            the pair is refused if one of those stands for different tokens.
    """
    student = checks.checked_linear(hidden, weight, bias)
    with torch.no_grad():
        teacher = checks.checked_linear(teacher_hidden, teacher_weight, teacher_bias, "teacher_")
    tokens = hidden.shape[:-1]
    wanted = [*tokens, teacher_hidden.shape[-1]]
    checks.check_shape("teacher_hidden", teacher_hidden, wanted, "the same tokens as hidden")
    if teacher.device != student.device:
        raise FixkitError(
            f"The teacher is on {teacher.device} and the student on {student.device}. Move "
            "teacher_hidden and teacher_weight to the student's device."
        )
    checks.check_choice("reduction", reduction, get_args(Reduction))
    checks.check_choice("direction", direction, get_args(Direction))
    checks.check_numbers(
        positive={
            "temperature": temperature,
            "softcap": softcap,
            "teacher_softcap": teacher_softcap,
        },
        finite={"scale": scale, "teacher_scale": teacher_scale, "beta": beta},
    )
    if not 0 < beta < 1:
        raise FixkitError(
            f"beta is {beta}. It must be strictly between 0 and 1; for the two ends, choose "
            "direction='forward' or direction='reverse'."
        )
    width = _shared_width(min(student.width, teacher.width), vocab_size, tokenizers)
    keep = _kept_tokens(mask, hidden)

    heads = [Head(student, width), Head(teacher, width, learns=False)]
    step = DivergenceStep(
        Transform.of(scale, softcap).times(1 / temperature),
        Transform.of(teacher_scale, teacher_softcap).times(1 / temperature),
        direction,
        beta,
    )
    chunk = _chunk(chunk_tokens, student)
    job = Job(heads, fastest(step, heads), student.tokens, chunk, rows_where(keep))
    if reduction == "none":
        return run_job(job, total=False)[0].reshape(tokens) * temperature**2
    count = max(int(keep.sum()), 1) if reduction == "mean" else 1
    factor = hidden.new_full((), temperature**2 / count, dtype=wide(student.dtype))
    return run_job(job, total=True, factor=factor)[0]


def _chunk(chunk_tokens: int | None, linear: Linear) -> int:
    if chunk_tokens is None:
        return chunk_rows(linear.width, linear.device)
    if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
        raise FixkitError(f"chunk_tokens is {chunk_tokens!r}. It must be a whole number above 0.")
    return chunk_tokens


def _shared_width(
    narrower: int,
    vocab_size: int | None,
    tokenizers: tuple[checks.Vocabulary, checks.Vocabulary] | None,
) -> int:
    if tokenizers is not None:
        narrower = min(narrower, checks.shared_token_count(*tokenizers))
    if vocab_size is not None and not 0 < vocab_size <= narrower:
        raise FixkitError(
            f"vocab_size is {vocab_size}. It must be from 1 to {narrower}, the number of ids that "
            "student and teacher share."
        )
    return vocab_size or narrower


def _kept_tokens(mask: Tensor | None, hidden: Tensor) -> Tensor:
    if mask is None:
        return hidden.new_ones(hidden.shape[:-1].numel(), dtype=torch.bool)
    checks.check_shape("mask", mask, hidden.shape[:-1], _ONE_A_TOKEN)
    mask = mask.to(hidden.device).reshape(-1)
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise FixkitError(
            "mask holds values other than 0 and 1. From labels, pass labels != -100; to weigh "
            "tokens, pass reduction='none' and weigh the result."
        )
    return mask != 0
