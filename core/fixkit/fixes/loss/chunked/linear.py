"""A linear head, and the three matmuls that serve one chunk of its tokens."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.torch_utils import at_least_fp32, version_of

Positions = slice | Tensor
"""Some tokens of a flattened batch: a range, or a tensor of their positions."""


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that ``F.linear`` would give ``tensor`` under the current autocast state."""
    probe = torch.empty(0, 0, dtype=tensor.dtype, device=tensor.device)
    return torch.nn.functional.linear(probe, probe).dtype


class LinearInputs:
    """The inputs of ``hidden @ weight.T + bias``: ``[tokens, H]``, ``[V, H]`` and ``[V]``.

    Attributes:
        dtype: The dtype of the logits, and of the matmul that makes them.
        width: ``V``.
        bitwise_repeatable: Whether recomputed logits must have the same bits. A matmul's rounding
            depends on its shape, so short chunks are then padded.
        differentiable: Hidden, weight and bias in autograd; None for one that requires no gradient.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.bitwise_repeatable = False
        self.num_tokens = hidden.shape[0]
        self.width = weight.shape[0]
        self.device = hidden.device
        self.differentiable = tuple(
            t if t is not None and t.requires_grad and torch.is_grad_enabled() else None
            for t in (hidden, weight, bias)
        )
        self._hold(hidden.detach(), weight.detach(), None if bias is None else bias.detach())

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
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """Hidden, weight and bias; None for one that gets no gradient from this loop."""
        return self.linear.differentiable if self.requires_grad else (None, None, None)


class ChunkMatmuls:
    """A head's forward and backward matmuls in one chunk loop, through one reused buffer.

    With ``column_major``, the logits of one vocabulary entry lie together in memory. A CPU's BLAS
    then repacks the small factor for each chunk, not the weight, and stays fast on short chunks.
    """

    def __init__(
        self,
        head: HeadSlice,
        chunk_size: int,
        num_tokens: int,
        *,
        backward: bool,
        column_major: bool,
    ) -> None:
        self._min_tokens = chunk_size if head.linear.bitwise_repeatable and not column_major else 0
        hidden, weight, bias = head.linear.values()
        dtype = head.linear.dtype
        self._head = head
        self._hidden = hidden
        self._weight = weight[: head.width].to(dtype)
        self._bias = None if bias is None else bias[: head.width].to(dtype)
        self._buffer = hidden.new_empty(
            max(min(chunk_size, num_tokens), self._min_tokens) * head.width, dtype=dtype
        )
        self._column_major = column_major
        self.grads = [
            hidden.new_zeros(tensor.shape, dtype=at_least_fp32(dtype))
            if backward and tensor is not None
            else None
            for tensor in head.differentiable
        ]

    def project(self, positions: Positions) -> Tensor:
        """Return the logits of these tokens, ``[tokens, width]``, valid until the next call."""
        self._positions = (
            positions if self._head.positions is None else self._head.positions[positions]
        )
        self._inputs = self._hidden[self._positions].to(self._buffer.dtype)
        inputs, width = self._inputs, self._head.width
        if len(inputs) < self._min_tokens:
            inputs = torch.nn.functional.pad(inputs, (0, 0, 0, self._min_tokens - len(inputs)))
        strides = (1, len(inputs)) if self._column_major else (width, 1)
        logits = self._buffer.as_strided((len(inputs), width), strides)
        if self._bias is None:
            torch.mm(inputs, self._weight.T, out=logits)
        else:
            torch.addmm(self._bias, inputs, self._weight.T, out=logits)
        return logits[: len(self._inputs)]

    def accumulate(self, grad: Tensor) -> None:
        """Backpropagate ``grad``, the gradient of the logits last projected, into ``grads``."""
        hidden, weight, bias = self.grads
        if hidden is not None:
            grad_hidden = (self._weight.T @ grad.T).T.to(hidden.dtype)
            if isinstance(self._positions, slice):
                hidden[self._positions] = grad_hidden
            else:
                hidden.index_add_(0, self._positions, grad_hidden)
        if weight is not None:
            add_product(weight[: self._head.width], grad.T, self._inputs)
        if bias is not None:
            bias[: self._head.width] += grad.sum(0, dtype=bias.dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """``total += left @ right``, where ``total`` may be wider than the factors.

    No half-precision sum runs across chunks, so the error does not grow with their number.
    """
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif _has_widening_matmul(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # A CPU multiplies in fp32 at no loss of speed; an accelerator needs its half-width units.
        dtype = total.dtype if total.device.type == "cpu" else left.dtype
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
