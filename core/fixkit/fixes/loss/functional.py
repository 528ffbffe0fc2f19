"""Losses of a linear head that never hold its ``[tokens, vocabulary]`` logits.

None of them shifts the labels. All follow autocast, sum in fp32 and return at least fp32.
"""

from __future__ import annotations

from typing import Literal, get_args

import torch
from torch import Tensor

from fixkit.common.host_sync import PendingRead, to_device, to_host
from fixkit.common.loss_graph import mark_cross_entropy
from fixkit.errors import FixkitError
from fixkit.fixes.loss import validate
from fixkit.fixes.loss.chunked.backward import run_with_autograd
from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp, mean_factor
from fixkit.fixes.loss.chunked.kl_div import Direction, KLDivOp
from fixkit.fixes.loss.chunked.linear import HeadSlice, LinearInputs
from fixkit.fixes.loss.chunked.loop import ChunkLoop, positions_where
from fixkit.fixes.loss.chunked.sizes import chunk_rows
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.chunked.triton_dispatch import select_op
from fixkit.fixes.loss.torch_utils import at_least_fp32, uncompiled

Reduction = Literal["mean", "sum", "none"]

_ONE_PER_TOKEN = "one entry for each token of hidden"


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
        class_weights: ``[V]``, as ``weight`` in ``F.cross_entropy``. It scales the z-loss too.
        chunk_tokens: Tokens in a chunk. By default it is chosen from device and shape.

    Returns:
        A scalar, or ``[...]`` with zeros at the ignored tokens.
    """
    linear = validate.checked_linear(hidden, weight, bias)
    validate.check_choice("reduction", reduction, get_args(Reduction))
    validate.check_numbers(
        positive={"softcap": softcap},
        finite={"scale": scale, "z_loss": z_loss, "label_smoothing": label_smoothing},
    )
    if not 0 <= label_smoothing <= 1:
        raise FixkitError(f"label_smoothing is {label_smoothing}. It must be from 0 to 1.")
    validate.check_shape("labels", labels, hidden.shape[:-1], _ONE_PER_TOKEN)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise FixkitError(f"labels has dtype {labels.dtype}. It must hold integer token ids.")
    if class_weights is not None:
        validate.check_shape("class_weights", class_weights, [linear.width], "one for each class")
        if class_weights.requires_grad:
            raise FixkitError("class_weights takes no gradient. Pass class_weights.detach().")
        class_weights = class_weights.to(linear.device, at_least_fp32(linear.dtype), copy=True)

    labels = labels.to(linear.device, torch.int64, copy=True).reshape(-1)
    host_labels, host_weights = to_host(labels, class_weights)  # The loss's only sync.
    keep = validate.label_mask(host_labels, linear.width, ignore_index)
    heads = [HeadSlice(linear, linear.width)]
    transform = Transform.of(scale, softcap)
    chunk_op = CrossEntropyOp(labels, transform, label_smoothing, z_loss, class_weights)
    chunk_size = _chunk_size(chunk_tokens, linear)
    loop = ChunkLoop(
        heads,
        select_op(chunk_op, heads),
        linear.num_tokens,
        chunk_size,
        positions_where(keep, linear.device),
    )
    factor = (
        mean_factor(host_labels, keep, host_weights, linear.dtype) if reduction == "mean" else None
    )
    on_device = None if factor is None else to_device(factor, linear.device)
    result = run_with_autograd(loop, reduce=reduction != "none", factor=on_device)[0]
    mark_cross_entropy(result, host_labels, keep, linear.width, host_weights, factor)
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
    tokenizers: tuple[validate.Tokenizer, validate.Tokenizer] | None = None,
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
    student = validate.checked_linear(hidden, weight, bias)
    with torch.no_grad():
        teacher = validate.checked_linear(teacher_hidden, teacher_weight, teacher_bias, "teacher_")
    tokens = hidden.shape[:-1]
    wanted = [*tokens, teacher_hidden.shape[-1]]
    validate.check_shape("teacher_hidden", teacher_hidden, wanted, "the same tokens as hidden")
    if teacher.device != student.device:
        raise FixkitError(
            f"The teacher is on {teacher.device} and the student on {student.device}. Move "
            "teacher_hidden and teacher_weight to the student's device."
        )
    validate.check_choice("reduction", reduction, get_args(Reduction))
    validate.check_choice("direction", direction, get_args(Direction))
    validate.check_numbers(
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
    width = _shared_vocab_size(min(student.width, teacher.width), vocab_size, tokenizers)
    keep = _token_mask(mask, hidden)

    heads = [HeadSlice(student, width), HeadSlice(teacher, width, requires_grad=False)]
    chunk_op = KLDivOp(
        Transform.of(scale, softcap).times(1 / temperature),
        Transform.of(teacher_scale, teacher_softcap).times(1 / temperature),
        direction,
        beta,
    )
    chunk_size = _chunk_size(chunk_tokens, student)
    loop = ChunkLoop(
        heads,
        select_op(chunk_op, heads),
        student.num_tokens,
        chunk_size,
        positions_where(keep, student.device),
    )
    if reduction == "none":
        return run_with_autograd(loop, reduce=False)[0].reshape(tokens) * temperature**2
    count = max(loop.num_kept, 1) if reduction == "mean" else 1
    factor = hidden.new_full((), temperature**2 / count, dtype=at_least_fp32(student.dtype))
    return run_with_autograd(loop, reduce=True, factor=factor)[0]


def _chunk_size(chunk_tokens: int | None, linear: LinearInputs) -> int:
    if chunk_tokens is None:
        return chunk_rows(linear.width, linear.device)
    if not isinstance(chunk_tokens, int) or chunk_tokens < 1:
        raise FixkitError(f"chunk_tokens is {chunk_tokens!r}. It must be a whole number above 0.")
    return chunk_tokens


def _shared_vocab_size(
    shared: int,
    vocab_size: int | None,
    tokenizers: tuple[validate.Tokenizer, validate.Tokenizer] | None,
) -> int:
    if tokenizers is not None:
        shared = min(shared, validate.shared_token_count(*tokenizers))
    if vocab_size is not None and not 0 < vocab_size <= shared:
        raise FixkitError(
            f"vocab_size is {vocab_size}. It must be from 1 to {shared}, the number of ids that "
            "student and teacher share."
        )
    return vocab_size or shared


def _token_mask(mask: Tensor | None, hidden: Tensor) -> Tensor:
    """Return which tokens count, flat and on the host."""
    if mask is None:
        return torch.ones(hidden.shape[:-1].numel(), dtype=torch.bool, device="cpu")
    validate.check_shape("mask", mask, hidden.shape[:-1], _ONE_PER_TOKEN)
    mask = PendingRead(mask).result().reshape(-1)
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise FixkitError(
            "mask holds values other than 0 and 1. From labels, pass labels != -100; for "
            "per-token weights, pass reduction='none' and multiply the result by them."
        )
    return mask != 0
