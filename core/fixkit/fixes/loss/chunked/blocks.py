"""The backward pass by blocks of the vocabulary, for one or more losses on a head's logits.

Each block of the weight's gradient comes from one matmul over all tokens of all the losses, so
that gradient needs no accumulator.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import (
    Grads,
    HeadSlice,
    LinearInputs,
    Positions,
    add_product,
    add_rows,
    project,
    spans,
    subset,
)
from fixkit.fixes.loss.chunked.loop import ChunkLoop, FusedOp
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.chunked.stored import Term, as_slice, as_tensor, to_device
from fixkit.fixes.loss.torch_utils import at_least_fp32


@dataclass
class BlockLoss:
    """A loss in a backward pass.

    Attributes:
        grad_output: ``[num_tokens]``, the gradient of each token's loss.
        may_be_masked: Whether code saw those losses, and so may have given many no gradient.
    """

    loop: ChunkLoop
    term: Term
    grad_output: Tensor
    may_be_masked: bool


def backpropagate_blocks(losses: Sequence[BlockLoss]) -> Grads:
    """Return the gradients of the head's inputs. The losses must share their ``StoredLogits``."""
    stored = losses[0].term.stored
    linear = stored.linear
    hidden, weight, bias = linear.values()
    layout = _Layout(losses)
    parts = [
        _Part(loss, tokens, rows)
        for loss, (tokens, rows) in zip(losses, layout.places, strict=True)
        if _count(rows)
    ]
    positions = subset(stored.positions, layout.rows)
    inputs = hidden[positions].to(linear.dtype)
    num_stored, sum_dtype = layout.num_stored, at_least_fp32(linear.dtype)
    stored_rows = subset(layout.rows, slice(0, num_stored))

    wants_hidden, _, wants_bias = (tensor is not None for tensor in linear.differentiable)
    grad_inputs = torch.zeros_like(inputs, dtype=sum_dtype) if wants_hidden else None
    grad_bias = inputs.new_empty(linear.width, dtype=sum_dtype) if wants_bias else None
    grad_weight = stored.grad
    if grad_weight is None:
        grad_weight = torch.empty_like(linear.weight_like, device=linear.device)
    buffer = inputs.new_empty(len(inputs) * _count(stored.blocks[0]))
    try:
        for columns in stored.blocks:
            block = buffer[: len(inputs) * _count(columns)].view(len(inputs), _count(columns))
            if num_stored:
                block[:num_stored] = stored.block(columns)[stored_rows]
            if num_stored < len(inputs):
                project(inputs[num_stored:], weight, bias, columns, out=block[num_stored:])
            _overwrite_with_gradient(block, columns, parts, is_tiled=layout.is_tiled)
            if grad_inputs is not None:
                add_product(grad_inputs, block, weight[columns].to(block.dtype), widen=False)
            for part in parts:
                part.add_labels(block, columns)
            if grad_weight.dtype == block.dtype:
                torch.mm(block.T, inputs, out=grad_weight[columns])
            else:
                grad_weight[columns] = block.T @ inputs
            if grad_bias is not None:
                grad_bias[columns] = block.sum(0, dtype=sum_dtype)
    finally:
        stored.release()  # Even after an error, since some of the logits are overwritten.
    del buffer, block, inputs
    if grad_inputs is None:
        return [None, grad_weight, grad_bias]
    for part in parts:
        part.backpropagate_labels(grad_inputs, weight)
    return [_scattered(grad_inputs, positions, linear, hidden.dtype), grad_weight, grad_bias]


class _Layout:
    """The rows of the blocks: those of ``StoredLogits`` that get a gradient, in the same order.

    Attributes:
        rows: Which those are.
        num_stored: How many of them, from the first, have their logits stored.
        places: For each loss, its tokens that get a gradient, and their rows in the blocks.
        is_tiled: Whether each loss has a range of the rows to itself.
    """

    def __init__(self, losses: Sequence[BlockLoss]) -> None:
        stored = losses[0].term.stored
        device = stored.linear.device
        tokens = [subset(one.loop.kept, slice(0, one.loop.num_kept)) for one in losses]
        self.places = [(kept, one.term.rows) for kept, one in zip(tokens, losses, strict=True)]
        self.is_tiled = _tile([rows for _, rows in self.places])
        if self.is_tiled and not any(one.may_be_masked for one in losses):
            self.rows: Positions = slice(0, sum(_count(rows) for _, rows in self.places))
            self.num_stored = min(_count(self.rows), stored.num_stored)
            return
        marked = [
            as_tensor(one.term.rows, device).where(one.grad_output[kept] != 0, -1)
            for kept, one in zip(tokens, losses, strict=True)
        ]
        on_host = torch.cat(marked).cpu()  # The only sync.
        needed = on_host[on_host >= 0].unique()
        self.rows = to_device(as_slice(needed), device)
        self.num_stored = int((needed < stored.num_stored).sum())
        self.places = []
        for kept, rows in zip(tokens, on_host.split([len(part) for part in marked]), strict=True):
            chosen = (rows >= 0).nonzero().squeeze(1)
            places = as_slice(chosen), as_slice(torch.searchsorted(needed, rows[chosen]))
            self.places.append(
                (subset(kept, to_device(places[0], device)), to_device(places[1], device))
            )
        self.is_tiled = _tile([rows for _, rows in self.places])


class _Part:
    """One loss's part of the blocks' gradient.

    A label's entry is the largest, and is known from the forward pass. It reaches the hidden
    states in fp32, outside the blocks' products, each of which may be rounded to half precision.
    """

    def __init__(self, loss: BlockLoss, tokens: Positions, rows: Positions) -> None:
        assert isinstance(loss.loop.chunk_op, FusedOp)
        self.rows = rows
        self._op = loss.loop.chunk_op
        head, *teachers = loss.loop.heads
        self._width, self._dtype = head.width, head.linear.dtype
        self._statistics, self._grad = loss.term.statistics[tokens], loss.grad_output[tokens]
        self._labels = self._op.label_gradient(tokens, self._statistics, self._grad)
        self._teachers = [_Teacher(teacher, tokens) for teacher in teachers]
        self._row_index = as_tensor(rows, head.linear.device)

    def overwrite(self, logits: Tensor, columns: slice) -> None:
        """Turn the logits of this loss's rows into their gradient, with zeros at the labels."""
        used = min(max(self._width - columns.start, 0), _count(columns))
        if used < _count(columns):
            logits[:, used:] = 0
        if not used:
            return
        within = slice(columns.start, columns.start + used)
        heads = [logits[:, :used], *(teacher.block(within) for teacher in self._teachers)]
        in_place = self._op.is_in_place([head.dtype for head in heads]) and not logits.is_cpu
        size = len(logits) if in_place else slice_rows(used, logits.device)
        for low, high in spans(0, len(logits), size):
            self._op.block_gradient(
                [head[low:high] for head in heads],
                columns.start,
                self._width,
                self._statistics[low:high],
                self._grad[low:high],
            )
        if self._labels is not None:
            index, outside = self._label_columns(columns)
            logits.scatter_(1, index, logits.gather(1, index).where(outside, 0))

    def add_labels(self, block: Tensor, columns: slice) -> None:
        """Add the gradient at the labels that lie in this block."""
        if self._labels is not None:
            index, outside = (part.squeeze(1) for part in self._label_columns(columns))
            values = self._labels[1].masked_fill(outside, 0).to(block.dtype)
            block.view(-1).index_add_(0, self._row_index * block.shape[1] + index, values)

    def backpropagate_labels(self, grad_inputs: Tensor, weight: Tensor) -> None:
        """Add what the labels' entries give to the hidden states' gradient."""
        if self._labels is not None:
            labels, values = self._labels
            for low, high in spans(0, len(labels), slice_rows(weight.shape[1], weight.device)):
                product = weight[labels[low:high]].to(self._dtype) * values[low:high, None]
                add_rows(grad_inputs, subset(self.rows, slice(low, high)), product)

    def _label_columns(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Return each label's column in a block, or any column, and whether it lies outside."""
        assert self._labels is not None
        offsets = self._labels[0].unsqueeze(1) - columns.start
        index = offsets.clamp(0, _count(columns) - 1)
        return index, index != offsets


class _Teacher:
    """A head that takes no gradient. Its logits are always computed again."""

    def __init__(self, head: HeadSlice, tokens: Positions) -> None:
        hidden, self._weight, self._bias = head.linear.values()
        self._inputs = hidden[subset(head.positions, tokens)].to(head.linear.dtype)

    def block(self, columns: slice) -> Tensor:
        logits = self._inputs.new_empty(len(self._inputs), _count(columns))
        project(self._inputs, self._weight, self._bias, columns, out=logits)
        return logits


def _overwrite_with_gradient(
    block: Tensor, columns: slice, parts: Sequence[_Part], *, is_tiled: bool
) -> None:
    if is_tiled:
        for part in parts:
            part.overwrite(block[part.rows], columns)
        return
    total = torch.zeros_like(block, dtype=at_least_fp32(block.dtype))
    for part in parts:
        own = block[part.rows].to(total.dtype, copy=True)
        part.overwrite(own, columns)
        add_rows(total, part.rows, own)
    block.copy_(total)


def _scattered(
    rows: Tensor, positions: Positions, linear: LinearInputs, dtype: torch.dtype
) -> Tensor:
    """Return the gradient of all hidden states, given that of those at ``positions``."""
    grad = rows.new_zeros(linear.num_tokens, rows.shape[1], dtype=dtype)
    for low, high in spans(0, len(rows), slice_rows(rows.shape[1], rows.device)):
        add_rows(grad, subset(positions, slice(low, high)), rows[low:high].to(dtype))
    return grad


def _tile(all_rows: Sequence[Positions]) -> bool:
    """Whether these are ranges that follow each other from zero, in some order."""
    if not all(isinstance(rows, slice) for rows in all_rows):
        return False
    ends = sorted((rows.start, rows.stop) for rows in all_rows if isinstance(rows, slice))
    return all(before[1] == after[0] for before, after in itertools.pairwise([(0, 0), *ends]))


def _count(positions: Positions) -> int:
    return len(positions) if isinstance(positions, Tensor) else positions.stop - positions.start
