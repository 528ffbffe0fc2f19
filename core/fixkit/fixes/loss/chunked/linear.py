"""A linear head, and the matmul that makes the logits of a chunk of its tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.matmul import write_product
from fixkit.fixes.loss.chunked.positions import Positions, spans, subset
from fixkit.fixes.loss.chunked.sizes import (
    aligned_part,
    row_stride,
)
from fixkit.fixes.loss.torch_utils import version_of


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
        """Return hidden, weight and bias, outside autograd, as they were at the start.

        Only the weight may have another dtype than the logits.
        """
        if self._versions != self._current_versions():
            raise FixkitError(
                "An input of the output head was changed in place, and its logits, which were "
                "never stored, are needed now. Finish with the logits and their backward pass "
                "before the change."
            )
        return self._values

    def _hold(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        # ``F.linear`` saves autocast's copy of its input, and no bias, so both may be written to.
        bias = None if bias is None else bias.to(self.dtype, copy=True)
        self._values = hidden.to(self.dtype), weight, bias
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
        self._bias = None if bias is None else bias[: head.width]
        self._stride = row_stride(head.width, hidden.device)
        self._buffer = hidden.new_empty(
            max(min(chunk_size, num_tokens), self._min_tokens) * self._stride, dtype=dtype
        )
        self._column_major = column_major

    def __call__(self, positions: Positions) -> Tensor:
        """Return the logits of these tokens, ``[tokens, width]``, valid until the next call."""
        self.positions = subset(self._head.positions, positions)
        inputs = self.inputs = self._hidden[self.positions]
        if len(inputs) < self._min_tokens:
            inputs = torch.nn.functional.pad(inputs, (0, 0, 0, self._min_tokens - len(inputs)))
        strides = (1, len(inputs)) if self._column_major else (self._stride, 1)
        logits = self._buffer.as_strided((len(inputs), self._head.width), strides)
        for columns in aligned_parts(logits):
            project(inputs, self.weight, self._bias, columns, out=logits[:, columns])
        return logits[: len(self.inputs)]


def project(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, columns: slice, *, out: Tensor
) -> None:
    """Write the logits of the vocabulary entries ``columns`` into ``out``, in its dtype."""
    factor = weight[columns].to(out.dtype).T
    write_product(out, inputs, factor, None if bias is None else bias[columns])


def aligned_parts(logits: Tensor) -> list[slice]:
    """Return the columns for each matmul: all of them, unless tensor cores need a cut."""
    width = logits.shape[1]
    return [slice(*ends) for ends in spans(0, width, aligned_part(width, logits.device))]
