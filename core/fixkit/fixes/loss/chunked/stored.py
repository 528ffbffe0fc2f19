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

from fixkit.fixes.loss.chunked.linear import (
    LinearInputs,
    Positions,
    project,
    spans,
    subset,
)
from fixkit.fixes.loss.chunked.loop import ChunkLoop, ChunkOp, FusedOp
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
        rows: For each of the loop's kept tokens, its row in ``stored``.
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

    @property
    def num_stored(self) -> int:
        """How many rows have their logits in ``grad``."""
        return 0 if self.grad is None else min(self.num_rows, self._capacity)

    def release(self) -> None:
        """Give up ``grad``, and the logits in it."""
        self.grad = None

    def block(self, columns: slice) -> Tensor:
        """Return the logits ``[rows, columns]``: a view of those vocabulary entries' gradient."""
        assert self.grad is not None
        return self.grad[columns].view(self.linear.dtype).view(self._capacity, -1)

    def run(self, loop: ChunkLoop) -> tuple[Tensor, Term]:
        """Add the tokens of a loop with a ``FusedOp``, and return their losses."""
        assert isinstance(loop.chunk_op, FusedOp)
        linear, head = self.linear, loop.heads[0]
        tokens = subset(loop.kept, slice(0, loop.num_kept))
        with torch.no_grad(), without_autocast(linear.device):
            rows = self._add(subset(head.positions, tokens), loop.num_kept)
        stored, others = split_by_row(rows, self.num_stored, linear.device)
        row_of = torch.empty(loop.num_tokens, dtype=torch.int64, device=linear.device)
        row_of[tokens] = as_tensor(to_device(rows, linear.device), linear.device)

        chunk_op = _WithStatistics(loop.chunk_op)
        chunk_size = forward_rows(loop.chunk_size, linear.width, linear.dtype, linear.device)
        results: list[Tensor] = []
        for part, is_stored in ((stored, True), (others, False)):
            kept = as_tensor(subset(tokens, part), linear.device)
            if not len(kept):
                continue
            size = chunk_size
            if is_stored and len(loop.heads) == 1:  # No matmul is left that needs a long chunk.
                size = min(size, slice_rows(head.width, linear.device))
            found = ChunkLoop(loop.heads, chunk_op, loop.num_tokens, size, kept).run(
                read=(lambda at: self._read(row_of[at])[:, : head.width]) if is_stored else None
            )
            results = [a + b for a, b in zip(results, found, strict=True)] if results else found
        return results[0], Term(self, to_device(rows, linear.device), results[1])

    def _add(self, positions: Positions, count: int) -> Positions:
        """Give rows to the tokens that have none, and return all tokens' rows, on the host."""
        first, device = self.num_rows, self.linear.device
        rows: Positions = slice(first, first + count)
        if first:
            positions = as_tensor(positions, device)
            row_of = positions.new_full((self.linear.num_tokens,), -1)
            row_of[self.positions] = torch.arange(first, device=device)
            rows = row_of[positions].cpu()  # The one sync of a further loss on these logits.
            new = (rows < 0).nonzero().squeeze(1)
            count = len(new)
            rows[new] = torch.arange(first, first + count, device="cpu")
            rows = as_slice(rows)
            added = positions[to_device(new, device)]
            positions = torch.cat([as_tensor(self.positions, device), added])
        self.positions, self.num_rows = positions, first + count
        if first < self.num_stored:
            hidden, weight, bias = self.linear.values()
            filled = slice(first, self.num_stored)
            inputs = hidden[subset(self.positions, filled)].to(self.linear.dtype)
            for columns in self.blocks:
                project(inputs, weight, bias, columns, out=self.block(columns)[filled])
        return rows

    def _read(self, rows: Tensor) -> Tensor:
        """Return a copy of these rows' logits, ``[rows, V]``."""
        linear, count = self.linear, self._num_whole
        shape = len(rows), row_stride(linear.width, linear.device)
        logits = torch.empty(shape, dtype=linear.dtype, device=linear.device)
        whole = slice(0, count * self._columns)
        blocks = self.block(whole).view(count, self._capacity, -1)
        logits[:, whole].unflatten(1, (count, -1)).copy_(blocks.index_select(1, rows).movedim(0, 1))
        for columns in self.blocks[count:]:
            logits[:, columns] = self.block(columns).index_select(0, rows)
        return logits


class _WithStatistics(ChunkOp):
    """Makes the statistics of a ``FusedOp`` its second result."""

    def __init__(self, fused: FusedOp) -> None:
        self._fused = fused
        self.accepts_strided = fused.accepts_strided

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return self._fused.is_in_place(dtypes)

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        return self._fused.loss_and_statistics(logits, positions, grad_output)


def split_by_row(rows: Positions, limit: int, device: torch.device) -> tuple[Positions, Positions]:
    """Return where ``rows``, which are on the host, are below ``limit``, and where they are not."""
    if isinstance(rows, slice):
        count = rows.stop - rows.start
        below = min(max(limit - rows.start, 0), count)
        return slice(0, below), slice(below, count)
    low, high = (mask.nonzero().squeeze(1) for mask in (rows < limit, rows >= limit))
    return to_device(low, device), to_device(high, device)


def as_tensor(positions: Positions, device: torch.device) -> Tensor:
    """Spell out a range of positions."""
    if isinstance(positions, Tensor):
        return positions
    return torch.arange(positions.start, positions.stop, device=device)


def as_slice(positions: Tensor) -> Positions:
    """Return positions that are on the host as a range, if they are one."""
    start = int(positions[0]) if len(positions) else 0
    span = slice(start, start + len(positions))
    return span if torch.equal(positions, as_tensor(span, positions.device)) else positions


def to_device(positions: Positions, device: torch.device) -> Positions:
    """Move positions from the host. CUDA stages such a copy, and need not be waited for."""
    if isinstance(positions, slice):
        return positions
    return positions.to(device, non_blocking=device.type == "cuda")
