"""A linear head, and the three matmuls that serve one chunk of its tokens."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.sizes import slice_rows

Ids = slice | Tensor
"""Some rows of a job: a range, or their numbers."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of ``dtype`` values are taken."""
    return torch.promote_types(dtype, torch.float32)


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype that ``F.linear`` would give ``tensor`` under the present autocast state."""
    probe = torch.empty(0, 0, dtype=tensor.dtype, device=tensor.device)
    return torch.nn.functional.linear(probe, probe).dtype


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place writes that autograd knows of."""
    return 0 if tensor.is_inference() else tensor._version


class Linear:
    """The inputs of ``hidden @ weight.T + bias``: ``[tokens, H]``, ``[V, H]`` and ``[V]``.

    Attributes:
        dtype: The dtype of the logits, and of the matmul that makes them.
        repeatable: Whether every projection must give the same bits. A matmul's rounding depends
            on its shape, so short chunks are then padded.
        targets: The three tensors that take the gradients; None where one needs none.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.repeatable = False
        self.tokens = hidden.shape[0]
        self.width = weight.shape[0]
        self.device = hidden.device
        self.targets = tuple(
            t if t is not None and t.requires_grad and torch.is_grad_enabled() else None
            for t in (hidden, weight, bias)
        )
        self._hold(hidden.detach(), weight.detach(), None if bias is None else bias.detach())

    def values(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return hidden, weight and bias, outside autograd, as they were at the start."""
        if not self._intact():
            raise FixkitError(
                "An input of the output head was changed in place, and its logits, which were "
                "never stored, are needed now. Finish with the logits and their backward pass "
                "before the change, or turn the fix off with `loss: false`."
            )
        return self._values

    def _hold(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._values = hidden, weight, bias
        self._versions = self._present_versions()

    def _intact(self) -> bool:
        return self._versions == self._present_versions()

    def _present_versions(self) -> list[int]:
        return [version_of(t) for t in self._values if t is not None]


@dataclass(frozen=True)
class Head:
    """The part of a ``Linear`` that one job reads.

    Attributes:
        width: Only the first ``width`` entries of the vocabulary are used.
        rows: For each row of the job, its token. None if they are the same.
        learns: Whether the job's gradient reaches this head.
    """

    linear: Linear
    width: int
    rows: Tensor | None = None
    learns: bool = True

    @property
    def targets(self) -> tuple[Tensor | None, ...]:
        """The tensors that take the gradients of hidden, weight and bias."""
        return self.linear.targets if self.learns else (None, None, None)


class HeadPass:
    """One pass of a head over a job's chunks, through one reused buffer.

    With ``by_column``, the logits of one vocabulary entry lie together in memory. A CPU's BLAS then
    repacks the small factor for each chunk, not the weight, and stays fast on short chunks.
    """

    def __init__(
        self, head: Head, chunk: int, rows: int, *, backward: bool, by_column: bool
    ) -> None:
        self._least = chunk if head.linear.repeatable and not by_column else 0
        hidden, weight, bias = head.linear.values()
        dtype = head.linear.dtype
        self._head = head
        self._hidden = hidden
        self._weight = weight[: head.width].to(dtype)
        self._bias = None if bias is None else bias[: head.width].to(dtype)
        self._buffer = hidden.new_empty(
            max(min(chunk, rows), self._least) * head.width, dtype=dtype
        )
        self._by_column = by_column
        self.grads = [
            hidden.new_zeros(target.shape, dtype=wide(dtype))
            if backward and target is not None
            else None
            for target in head.targets
        ]

    def project(self, ids: Ids) -> Tensor:
        """Return the logits of these rows, ``[rows, width]``, valid until the next call."""
        self._tokens = ids if self._head.rows is None else self._head.rows[ids]
        self._inputs = self._hidden[self._tokens].to(self._buffer.dtype)
        inputs, width = self._inputs, self._head.width
        if len(inputs) < self._least:
            inputs = torch.nn.functional.pad(inputs, (0, 0, 0, self._least - len(inputs)))
        strides = (1, len(inputs)) if self._by_column else (width, 1)
        logits = self._buffer.as_strided((len(inputs), width), strides)
        if self._bias is None:
            torch.mm(inputs, self._weight.T, out=logits)
        else:
            torch.addmm(self._bias, inputs, self._weight.T, out=logits)
        return logits[: len(self._inputs)]

    def accumulate(self, grad: Tensor) -> None:
        """Add what follows from ``grad``, the gradient of the logits last projected."""
        hidden, weight, bias = self.grads
        if hidden is not None:
            rows = (self._weight.T @ grad.T).T.to(hidden.dtype)
            if isinstance(self._tokens, slice):
                hidden[self._tokens] = rows
            else:
                hidden.index_add_(0, self._tokens, rows)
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
        step = slice_rows(max(right.shape), total.device)
        for part, factor in zip(total.split(step), left.split(step), strict=True):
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
