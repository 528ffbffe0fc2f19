"""The forward pass of losses whose gradient is computed by blocks of the vocabulary.

The weight's gradient is allocated early, and its memory keeps the logits of as many tokens as fit.
The backward pass reads each block of them just before it writes that block of the gradient.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from fixkit.common.host_sync import to_host
from fixkit.fixes.loss.chunked.linear import LinearInputs, project
from fixkit.fixes.loss.chunked.loop import ChunkLoop, ChunkOp, FusedOp
from fixkit.fixes.loss.chunked.positions import (
    Positions,
    as_slice,
    as_tensor,
    length,
    on_device,
    spans,
    subset,
)
from fixkit.fixes.loss.chunked.sizes import (
    aligned_part,
    block_columns,
    forward_rows,
    row_stride,
    scratch_rows,
    slice_rows,
)
from fixkit.fixes.loss.torch_utils import without_autocast

_latest: weakref.WeakValueDictionary[int, StoredLogits] = weakref.WeakValueDictionary()
"""By ``weight_id``. Of several calls of one head, only the last keeps logits; its backward pass
comes first."""


@dataclasses.dataclass
class Term:
    """What the backward pass needs of one loss.

    Attributes:
        rows: For each of the loop's kept tokens, its row in ``stored``. They are on the host.
        statistics: ``[num_tokens, k]``, from the loop's ``FusedOp``.
    """

    stored: StoredLogits
    rows: Positions
    statistics: Tensor


class StoredLogits:
    """A row for each token that a loss reads of one call of a head, and the first rows' logits.

    Attributes:
        positions: Each row's position in the head's hidden states.
        blocks: The vocabulary, cut into blocks.
        grad: The tensor that will be the weight's gradient. None once it is given up.
    """

    def __init__(self, linear: LinearInputs, chunk_size: int) -> None:
        self.linear = linear
        self.positions: Positions = slice(0, 0)
        self.num_rows = 0
        width, device = linear.width, linear.device
        self._columns = block_columns(linear.num_tokens, chunk_size, width, device)
        aligned = aligned_part(width, device)
        ends = [*spans(0, aligned, self._columns), *spans(aligned, width, width)]
        self.blocks = [slice(*pair) for pair in ends]
        self._num_whole = aligned // self._columns
        self._capacity = scratch_rows(linear.weight_like, linear.dtype)
        if (earlier := _latest.get(linear.weight_id)) is not None:
            earlier.release()
        _latest[linear.weight_id], linear.held = self, weakref.ref(self)
        self.grad: Tensor | None = torch.empty_like(linear.weight_like, device=device)

    def release(self) -> None:
        """Give up ``grad``, and the logits in it."""
        self.grad = None

    def num_stored(self, grad: Tensor | None) -> int:
        """Return how many rows have their logits in ``grad``."""
        return 0 if grad is None else min(self.num_rows, self._capacity)

    def block(self, grad: Tensor, columns: slice) -> Tensor:
        """Return the logits ``[rows, columns]``: a view of those vocabulary entries' gradient."""
        return grad[columns].view(self.linear.dtype).view(self._capacity, -1)

    def run(self, loop: ChunkLoop) -> tuple[Tensor, Term]:
        """Add the tokens of a loop with a ``FusedOp``, and return their losses."""
        assert isinstance(loop.chunk_op, FusedOp)
        linear, head, device = self.linear, loop.heads[0], self.linear.device
        tokens = subset(loop.kept, slice(0, loop.num_kept))
        grad, first = self.grad, self.num_rows
        rows = self._add(subset(head.positions, tokens))
        if grad is not None and first < self.num_stored(grad):
            self._fill(grad, slice(first, self.num_stored(grad)))
        row_of = torch.empty(loop.num_tokens, dtype=torch.int64, device=device)
        row_of[tokens] = as_tensor(on_device(rows, device), device)

        def read(positions: Positions) -> Tensor:
            assert grad is not None
            return self._read(grad, row_of[positions])[:, : head.width]

        chunk_op = _WithStatistics(loop.chunk_op)
        chunk_size = forward_rows(loop.chunk_size, linear.width, linear.dtype, device)
        stored, others = _split(rows, self.num_stored(grad))
        results = []
        for part, reader in ((stored, read), (others, None)):
            size = chunk_size
            if reader and len(loop.heads) == 1:  # No matmul is left that needs a long chunk.
                size = min(size, slice_rows(head.width, device))
            if length(part):
                kept = as_tensor(subset(tokens, on_device(part, device)), device)
                one = ChunkLoop(loop.heads, chunk_op, loop.num_tokens, size, kept)
                results.append(one.run(read=reader))
        losses, statistics = (sum(both[1:], both[0]) for both in zip(*results, strict=True))
        return losses, Term(self, rows, statistics)

    def _add(self, positions: Positions) -> Positions:
        """Give rows to the tokens that have none, and return all tokens' rows, on the host."""
        first, device = self.num_rows, self.linear.device
        if not first:
            self.positions, self.num_rows = positions, length(positions)
            return slice(0, self.num_rows)
        known, positions = as_tensor(self.positions, device), as_tensor(positions, device)
        row_of = known.new_full((self.linear.num_tokens,), -1)
        row_of[known] = torch.arange(first, device=device)
        (rows,) = to_host(row_of[positions])
        new = (rows < 0).nonzero().squeeze(1)
        rows[new] = torch.arange(first, first + len(new), device="cpu")
        self.positions = torch.cat([known, positions[on_device(new, device)]])
        self.num_rows += len(new)
        return as_slice(rows)

    def _fill(self, grad: Tensor, rows: slice) -> None:
        hidden, weight, bias = self.linear.values()
        inputs = hidden[subset(self.positions, rows)]
        with without_autocast(inputs.device):
            for columns in self.blocks:
                project(inputs, weight, bias, columns, out=self.block(grad, columns)[rows])

    def _read(self, grad: Tensor, rows: Tensor) -> Tensor:
        """Return a copy of these rows' logits, ``[rows, V]``."""
        linear, count = self.linear, self._num_whole
        shape = len(rows), row_stride(linear.width, linear.device)
        logits = grad.new_empty(shape, dtype=linear.dtype)
        whole = slice(0, count * self._columns)
        blocks = self.block(grad, whole).view(count, self._capacity, -1)
        logits[:, whole].unflatten(1, (count, -1)).copy_(blocks.index_select(1, rows).movedim(0, 1))
        for columns in self.blocks[count:]:
            logits[:, columns] = self.block(grad, columns).index_select(0, rows)
        return logits


class _WithStatistics(ChunkOp):
    """Makes the statistics of a ``FusedOp`` its second result."""

    def __init__(self, fused: FusedOp) -> None:
        self._fused = fused
        self.accepts_strided, self.widens = fused.accepts_strided, fused.widens

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return self._fused.is_in_place(dtypes)

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        return self._fused.loss_and_statistics(logits, positions, grad_output)


def _split(rows: Positions, limit: int) -> tuple[Positions, Positions]:
    """Return where ``rows`` are below ``limit``, and where they are not."""
    if isinstance(rows, Tensor):
        return (rows < limit).nonzero().squeeze(1), (rows >= limit).nonzero().squeeze(1)
    below = min(max(limit - rows.start, 0), length(rows))
    return slice(0, below), slice(below, length(rows))
