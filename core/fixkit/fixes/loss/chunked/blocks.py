"""The backward pass by blocks of the vocabulary, for one or more losses on a head's logits.

Each block of the weight's gradient comes from one matmul over all tokens of all the losses, so
that gradient needs no accumulator.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.common.host_sync import to_host
from fixkit.fixes.loss.chunked.accumulators import Grads
from fixkit.fixes.loss.chunked.linear import HeadSlice, LinearInputs, project
from fixkit.fixes.loss.chunked.loop import ChunkLoop, FusedOp
from fixkit.fixes.loss.chunked.matmul import add_product, write_product
from fixkit.fixes.loss.chunked.positions import (
    Positions,
    add_rows,
    as_slice,
    as_tensor,
    length,
    on_device,
    spans,
    subset,
)
from fixkit.fixes.loss.chunked.sizes import block_slice_rows
from fixkit.fixes.loss.chunked.stored import Term
from fixkit.fixes.loss.torch_utils import at_least_fp32

_HOST = torch.device("cpu")


@dataclass
class BlockLoss:
    """A loss in a backward pass.

    Attributes:
        grad_output: ``[num_tokens]``, the gradient of each token's loss.
        may_be_masked: Whether to look for tokens whose gradient is zero, and leave them out.
    """

    loop: ChunkLoop
    term: Term
    grad_output: Tensor
    may_be_masked: bool


def backpropagate_blocks(losses: Sequence[BlockLoss]) -> Grads:
    """Return the gradients of the head's inputs. The losses must share their ``StoredLogits``."""
    stored = losses[0].term.stored
    # Its logits are about to be overwritten. In one step, so that no other thread takes it too.
    grad_weight, stored.grad = stored.grad, None
    linear = stored.linear
    hidden, weight, bias = linear.values()
    rows, parts = _lay_out(losses)
    num_stored = int((as_tensor(rows, _HOST) < stored.num_stored(grad_weight)).sum())
    rows = on_device(rows, linear.device)
    positions, stored_rows = subset(stored.positions, rows), subset(rows, slice(0, num_stored))
    inputs = hidden[positions]

    wants_hidden, _, wants_bias = (tensor is not None for tensor in linear.differentiable)
    sum_dtype = at_least_fp32(linear.dtype)
    grad_inputs = inputs.new_zeros(inputs.shape, dtype=sum_dtype) if wants_hidden else None
    grad_bias = inputs.new_empty(linear.width, dtype=sum_dtype) if wants_bias else None
    if grad_weight is None:
        grad_weight = torch.empty_like(linear.weight_like, device=linear.device)
    buffer = inputs.new_empty(len(inputs) * max(map(length, stored.blocks)))
    for columns in stored.blocks:
        block = buffer[: len(inputs) * length(columns)].view(len(inputs), length(columns))
        if num_stored:
            block[:num_stored] = stored.block(grad_weight, columns)[stored_rows]
        if num_stored < len(inputs):
            project(inputs[num_stored:], weight, bias, columns, out=block[num_stored:])
        total = _overwrite_with_gradient(block, columns, parts)
        if grad_inputs is not None:
            add_product(grad_inputs, block, weight[columns].to(block.dtype), widen=False)
        for part in parts:
            part.add_labels(total, columns)
        block.copy_(total)
        write_product(grad_weight[columns], block.T, inputs)
        if grad_bias is not None:
            grad_bias[columns] = block.sum(0, dtype=sum_dtype)
    del buffer, block, total, inputs
    if grad_inputs is None:
        return [None, grad_weight, grad_bias]
    for part in parts:
        part.backpropagate_labels(grad_inputs, weight)
    return [_scattered(grad_inputs, positions, linear), grad_weight, grad_bias]


def _lay_out(losses: Sequence[BlockLoss]) -> tuple[Positions, list[_Part]]:
    """Return the rows of ``StoredLogits`` that get a gradient, on the host, and the losses' parts.

    The blocks have those rows, in order, so the stored ones come first.
    """
    device = losses[0].grad_output.device
    tokens = [subset(one.loop.kept, slice(0, one.loop.num_kept)) for one in losses]
    rows = [as_tensor(one.term.rows, _HOST) for one in losses]
    masks = [
        one.grad_output[kept] != 0 if one.may_be_masked else None
        for one, kept in zip(losses, tokens, strict=True)
    ]
    for index, mask in enumerate(to_host(*masks)):
        if mask is not None:
            chosen = as_slice(mask.nonzero().squeeze(1))
            tokens[index] = subset(tokens[index], on_device(chosen, device))
            rows[index] = rows[index][chosen]
    needed = torch.cat(rows).unique()
    return as_slice(needed), [
        _Part(loss, kept, on_device(as_slice(torch.searchsorted(needed, own)), device))
        for loss, kept, own in zip(losses, tokens, rows, strict=True)
        if len(own)
    ]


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
        self._own_rows = torch.arange(length(rows), device=head.linear.device)

    def overwrite(self, logits: Tensor, columns: slice) -> None:
        """Turn the logits of this loss's rows into their gradient, with zeros at the labels."""
        used = min(max(self._width - columns.start, 0), length(columns))
        if used < length(columns):
            logits[:, used:] = 0
        if not used:
            return
        within = slice(columns.start, columns.start + used)
        heads = [logits[:, :used], *(teacher.block(within) for teacher in self._teachers)]
        in_place = self._op.is_in_place([head.dtype for head in heads]) and not logits.is_cpu
        size = len(logits) if in_place else block_slice_rows(used, logits.device)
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
            entries = self._own_rows, index  # ``scatter_`` would copy bf16 logits on a CPU.
            logits[entries] = logits[entries].where(outside, 0)

    def add_labels(self, block: Tensor, columns: slice) -> None:
        """Add the gradient at the labels that lie in this block."""
        if self._labels is not None:
            index, outside = self._label_columns(columns)
            values = self._labels[1].masked_fill(outside, 0).to(block.dtype)
            block.view(-1).index_add_(0, self._row_index * block.shape[1] + index, values)

    def backpropagate_labels(self, grad_inputs: Tensor, weight: Tensor) -> None:
        """Add what the labels' entries give to the hidden states' gradient."""
        if self._labels is not None:
            labels, values = self._labels
            for low, high in spans(
                0, len(labels), block_slice_rows(weight.shape[1], weight.device)
            ):
                product = weight[labels[low:high]].to(self._dtype) * values[low:high, None]
                add_rows(grad_inputs, subset(self.rows, slice(low, high)), product)

    def _label_columns(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Return each label's column in a block, or any column, and whether it lies outside."""
        assert self._labels is not None
        offsets = self._labels[0] - columns.start
        index = offsets.clamp(0, length(columns) - 1)
        return index, index != offsets


class _Teacher:
    """A head that takes no gradient. Its logits are always computed again."""

    def __init__(self, head: HeadSlice, tokens: Positions) -> None:
        hidden, self._weight, self._bias = head.linear.values()
        self._inputs = hidden[subset(head.positions, tokens)]

    def block(self, columns: slice) -> Tensor:
        logits = self._inputs.new_empty(len(self._inputs), length(columns))
        project(self._inputs, self._weight, self._bias, columns, out=logits)
        return logits


def _overwrite_with_gradient(block: Tensor, columns: slice, parts: Sequence[_Part]) -> Tensor:
    """Return ``block``, or if losses share tokens, the fp32 sum that it was rounded from."""
    in_place = all(isinstance(part.rows, slice) for part in parts)
    if in_place and sum(length(part.rows) for part in parts) == len(block):  # None overlap.
        for part in parts:
            part.overwrite(block[part.rows], columns)
        return block
    total = torch.zeros_like(block, dtype=at_least_fp32(block.dtype))
    for part in parts:
        own = block[part.rows].to(total.dtype, copy=True)
        part.overwrite(own, columns)
        add_rows(total, part.rows, own)
    block.copy_(total)
    return total


def _scattered(rows: Tensor, positions: Positions, linear: LinearInputs) -> Tensor:
    """Return the gradient of all hidden states, given that of those at ``positions``."""
    hidden = linear.differentiable[0]
    assert hidden is not None
    grad = hidden.new_zeros(hidden.shape)
    for low, high in spans(0, len(rows), block_slice_rows(rows.shape[1], rows.device)):
        add_rows(grad, subset(positions, slice(low, high)), rows[low:high].to(grad.dtype))
    return grad
