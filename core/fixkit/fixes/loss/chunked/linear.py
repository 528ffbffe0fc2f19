"""A linear head, and the three matmuls that serve one chunk of its tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.sizes import (
    aligned_part,
    prefers_logits_grad,
    row_stride,
    slice_rows,
)
from fixkit.fixes.loss.torch_utils import at_least_fp32, version_of

Positions = slice | Tensor
"""Some tokens of a flattened batch: a range, or a tensor of their positions."""

Grads = list[Tensor | None]
"""The gradients of hidden, weight and bias; None for one that requires none."""


def spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut a range into pieces of at most ``size``, and yield the ends of each."""
    return ((low, min(low + size, stop)) for low in range(start, stop, size))


def subset(positions: Positions | None, part: Positions) -> Positions:
    """Return ``positions[part]``, where None stands for all tokens in order."""
    if positions is None:
        return part
    if isinstance(positions, Tensor):
        return positions[part]
    if isinstance(part, Tensor):
        return part + positions.start
    return slice(positions.start + part.start, positions.start + part.stop)


def add_rows(total: Tensor, positions: Positions, rows: Tensor) -> None:
    """``total[positions] += rows``, where a position may occur more than once."""
    if isinstance(positions, slice):
        total[positions].add_(rows)
    else:
        total.index_add_(0, positions, rows.to(total.dtype))


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that ``F.linear`` would give ``tensor`` under the current autocast state."""
    probe = torch.empty(0, 0, dtype=tensor.dtype, device=tensor.device)
    return torch.nn.functional.linear(probe, probe).dtype


class Held(Protocol):
    """Work that a forward pass has done for the backward pass, which can also do without it."""

    def release(self) -> None:
        """Free its memory."""


class LinearInputs:
    """The inputs of ``hidden @ weight.T + bias``: ``[tokens, H]``, ``[V, H]`` and ``[V]``.

    Attributes:
        dtype: The dtype of the logits, and of the matmul that makes them.
        width: ``V``.
        bitwise_repeatable: Whether recomputed logits must have the same bits. A matmul's rounding
            depends on its shape, so short chunks are then padded.
        differentiable: Hidden, weight and bias in autograd; None for one that requires no gradient.
        held: A weak reference to what the head's losses keep in the memory of the weight's
            gradient. There is at most one such thing, however many losses there are.
        weight_like: A meta tensor with the shape and dtype of the weight's gradient.
        weight_id: The same for all calls of a head with one weight.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.bitwise_repeatable = False
        self.num_tokens = hidden.shape[0]
        self.width = weight.shape[0]
        self.device = hidden.device
        self.held: Callable[[], Held | None] = lambda: None
        self.weight_like = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        self.weight_id = id(weight)
        self.differentiable = tuple(
            t if t is not None and t.requires_grad and torch.is_grad_enabled() else None
            for t in (hidden, weight, bias)
        )
        self._hold(hidden.detach(), weight.detach(), None if bias is None else bias.detach())

    @property
    def trains_weight(self) -> bool:
        """Whether the weight requires a gradient."""
        return self.differentiable[1] is not None

    def release(self) -> None:
        """Free what the losses hold for their backward pass. It is computed again if needed."""
        if (held := self.held()) is not None:
            held.release()

    def values(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return hidden, weight and bias, outside autograd, as they were at the start."""
        if self._versions != self._current_versions():
            raise FixkitError(
                "An input of the output head was changed in place, and its logits, which were "
                "never stored, are needed now. Finish with the logits and their backward pass "
                "before the change."
            )
        return self._values

    def _hold(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._values = hidden, weight, bias
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [version_of(t) for t in self._values if t is not None]


@dataclass(frozen=True)
class HeadSlice:
    """The tokens and vocabulary entries of a head that one chunk loop reads.

    Attributes:
        width: Only the first ``width`` entries of the vocabulary are used.
        positions: For each token of the loop, its position in ``hidden``. None if it is the same.
        requires_grad: Whether the loop's gradient reaches this head.
    """

    linear: LinearInputs
    width: int
    positions: Tensor | None = None
    requires_grad: bool = True

    @property
    def takes_grad(self) -> bool:
        """Whether one of the head's inputs gets a gradient from this loop."""
        return self.requires_grad and any(t is not None for t in self.linear.differentiable)


class ChunkProjector:
    """Computes a head's logits in one chunk loop, into one reused buffer.

    With ``column_major``, the logits of one vocabulary entry lie together in memory. A CPU's BLAS
    then repacks the small factor for each chunk, not the weight, and stays fast on short chunks.

    Attributes:
        weight: ``[width, H]``, in the dtype of the matmul.
        positions: The positions in the head's hidden states of the tokens last projected.
        inputs: Those hidden states, in the dtype of the matmul.
    """

    def __init__(
        self, head: HeadSlice, chunk_size: int, num_tokens: int, *, column_major: bool
    ) -> None:
        self._min_tokens = chunk_size if head.linear.bitwise_repeatable and not column_major else 0
        hidden, weight, bias = head.linear.values()
        dtype = head.linear.dtype
        self._head = head
        self._hidden = hidden
        self.weight = weight[: head.width].to(dtype)
        self._bias = None if bias is None else bias[: head.width].to(dtype)
        self._stride = row_stride(head.width, hidden.device)
        self._buffer = hidden.new_empty(
            max(min(chunk_size, num_tokens), self._min_tokens) * self._stride, dtype=dtype
        )
        self._column_major = column_major

    def __call__(self, positions: Positions) -> Tensor:
        """Return the logits of these tokens, ``[tokens, width]``, valid until the next call."""
        self.positions = subset(self._head.positions, positions)
        inputs = self.inputs = self._hidden[self.positions].to(self._buffer.dtype)
        if len(inputs) < self._min_tokens:
            inputs = torch.nn.functional.pad(inputs, (0, 0, 0, self._min_tokens - len(inputs)))
        strides = (1, len(inputs)) if self._column_major else (self._stride, 1)
        logits = self._buffer.as_strided((len(inputs), self._head.width), strides)
        for columns in _aligned_parts(logits):
            project(inputs, self.weight, self._bias, columns, out=logits[:, columns])
        return logits[: len(self.inputs)]


def project(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, columns: slice, *, out: Tensor
) -> None:
    """Write the logits of the vocabulary entries ``columns`` into ``out``, in its dtype."""
    factor = weight[columns].to(out.dtype).T
    if bias is None:
        torch.mm(inputs, factor, out=out)
    else:
        torch.addmm(bias[columns].to(out.dtype), inputs, factor, out=out)


def _aligned_parts(logits: Tensor) -> list[slice]:
    width = logits.shape[1]
    return [slice(*ends) for ends in spans(0, width, aligned_part(width, logits.device))]


class GradSums:
    """The gradients of a head's inputs, summed in fp32 over chunks and over losses."""

    def __init__(self, linear: LinearInputs) -> None:
        self._grads = [
            None
            if t is None
            else torch.zeros(t.shape, dtype=at_least_fp32(linear.dtype), device=linear.device)
            for t in linear.differentiable
        ]

    def add(self, projector: ChunkProjector, grad: Tensor) -> None:
        """Backpropagate ``grad``, the gradient of the logits that ``projector`` made last."""
        hidden, weight, bias = self._grads
        for columns in _aligned_parts(grad):
            part, factor = grad[:, columns], projector.weight[columns]
            if hidden is not None:
                # On an accelerator, the transposed product's rows would not be aligned.
                product = (factor.T @ part.T).T if grad.is_cpu else part @ factor
                add_rows(hidden, projector.positions, product)
            if weight is not None:
                add_product(weight[columns], part.T, projector.inputs)
        if bias is not None:
            bias[: grad.shape[1]] += grad.sum(0, dtype=bias.dtype)

    def merge(self, other: GradSums) -> None:
        """Add the sums of another loss on the same head."""
        for grad, more in zip(self._grads, other.take(), strict=True):
            if grad is not None and more is not None:
                grad.add_(more)

    def scale(self, factor: Tensor) -> None:
        """Multiply what has been summed so far."""
        for grad in self._grads:
            if grad is not None:
                grad.mul_(factor.to(grad.device))

    def take(self) -> Grads:
        """Return the gradients, and keep no reference to them."""
        grads, self._grads = self._grads, []
        return grads


class LogitsGrad:
    """Stands in for ``GradSums`` on a short batch, where the logits' own gradient is smaller."""

    def __init__(self, linear: LinearInputs) -> None:
        self._linear = linear
        shape = linear.num_tokens, row_stride(linear.width, linear.device)
        self._grad = torch.zeros(shape, dtype=linear.dtype, device=linear.device)

    def add(self, projector: ChunkProjector, grad: Tensor) -> None:
        """Add ``grad``, the gradient of the logits that ``projector`` made last."""
        add_rows(self._grad[:, : grad.shape[1]], projector.positions, grad)

    def take(self) -> Grads:
        """Backpropagate all tokens at once."""
        grad = self._grad[:, : self._linear.width]
        hidden, weight, _ = self._linear.values()
        wanted = [tensor is not None for tensor in self._linear.differentiable]
        return [
            grad @ weight.to(grad.dtype) if wanted[0] else None,
            grad.T @ hidden.to(grad.dtype) if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        ]


Accumulator = GradSums | LogitsGrad


def keeps_logits_grad(linear: LinearInputs) -> bool:
    """Whether ``LogitsGrad`` takes less memory for this head than ``GradSums``."""
    return linear.trains_weight and prefers_logits_grad(linear.num_tokens, linear.weight_like)


def new_accumulator(linear: LinearInputs) -> Accumulator:
    """Return the smaller of the two kinds, at zero."""
    return LogitsGrad(linear) if keeps_logits_grad(linear) else GradSums(linear)


def add_product(total: Tensor, left: Tensor, right: Tensor, *, widen: bool = True) -> None:
    """``total += left @ right``, where ``total`` may be wider than the factors.

    No half-precision sum runs across chunks, so the error does not grow with their number.

    Args:
        widen: Whether a CPU multiplies in the dtype of ``total``. That is slower, and spares the
            product a rounding.
    """
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_widening_matmul(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        dtype = total.dtype if widen and total.is_cpu else left.dtype
        right = right.to(dtype)
        size = slice_rows(max(right.shape), total.device)
        for part, factor in zip(total.split(size), left.split(size), strict=True):
            part += factor.to(dtype) @ right


@functools.cache
def _has_widening_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the matmul with an fp32 result that newer releases of torch have on some devices."""
    factor = torch.ones(16, 16, dtype=dtype, device=device)
    total = torch.full((16, 16), 2.0**-12, device=device)
    try:
        torch.addmm(total, factor.T, factor, out_dtype=total.dtype, out=total)
    except (TypeError, RuntimeError):
        return False
    return bool((total == 16 + 2.0**-12).all())
