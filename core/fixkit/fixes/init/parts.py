"""Reads from a stored tensor just the values that a rank holds."""

import dataclasses
import functools
import math

import torch

from fixkit.fixes.init.shards import Part
from fixkit.fixes.init.slots import Slot
from fixkit.fixes.init.stored import BLOCK, Stored


def write(entry: Stored, slot: Slot) -> None:
    """Write this rank's part of ``entry`` into the memory that ``slot`` has."""
    read(entry, slot.part, slot.local)


def read(entry: Stored, part: Part, out: torch.Tensor) -> torch.Tensor:
    """Fill ``out`` with ``part`` of ``entry``, and return it."""
    if out.numel() == 0:
        return out
    sizes = tuple(map(len, part.box))
    in_one_stretch = sizes[1:] == entry.shape[1:]
    row = math.prod(entry.shape[1:])
    first = part.box[0].start * row if sizes else 0
    if in_one_stretch and part.strides is None:
        entry.copy_into(out, first + (part.start or 0))
    elif part.start is not None:
        box = out.new_empty_strided(sizes, part.strides) if part.strides else out.new_empty(sizes)
        read(entry, Part(part.box), box)
        out.copy_(box.as_strided((out.numel(),), (1,), part.start))
    else:
        columns = tuple(slice(indices.start, indices.stop) for indices in part.box[1:])
        for rows in out.split(max(1, BLOCK // row)):
            block = torch.empty((len(rows), *entry.shape[1:]), dtype=entry.dtype, device="cpu")
            entry.copy_into(block, first)
            rows.copy_(block[(slice(None), *columns)])
            first += block.numel()
    return out


def grown(entry: Stored, slot: Slot) -> Stored:
    """Return ``entry`` as the tokenizer fix would have extended it: new rows are the mean row.

    It is returned as it is unless the slot is longer in one dimension and equal in the others.
    """
    shape = tuple(slot.shape)
    if len(shape) != len(entry.shape):
        return entry
    dims = [dim for dim, size in enumerate(shape) if size != entry.shape[dim]]
    if len(dims) != 1 or shape[dims[0]] < entry.shape[dims[0]]:
        return entry
    dtype = slot.tensor.dtype
    extend = functools.partial(_extend_rows if dims == [0] else _extend, entry, shape, dims[0])
    return dataclasses.replace(entry, shape=shape, copy_into=functools.partial(extend, dtype))


def _extend_rows(
    entry: Stored, shape: tuple[int, ...], _: int, dtype: torch.dtype, out: torch.Tensor, start: int
) -> None:
    values = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
    old = min(len(values), max(0, math.prod(entry.shape) - start))
    if old:
        entry.copy_into(values[:old], start)
    if old < len(values):
        row = math.prod(shape[1:])
        total = torch.zeros(row, dtype=torch.float64, device="cpu")
        for block in entry.blocks(row):
            total += block.view(-1, row).to(dtype).sum(0, dtype=torch.float64)
        columns = torch.arange(start + old, start + len(values), device="cpu") % row
        values[old:].copy_((total / entry.shape[0])[columns])
    if not out.is_contiguous():
        out.copy_(values.view(out.shape))


def _extend(
    entry: Stored,
    shape: tuple[int, ...],
    dim: int,
    dtype: torch.dtype,
    out: torch.Tensor,
    start: int,
) -> None:
    old = entry.read().to(dtype)
    mean = old.mean(dim, keepdim=True, dtype=torch.float64).to(dtype)
    whole = torch.cat([old, mean.repeat_interleave(shape[dim] - old.shape[dim], dim)], dim)
    out.copy_(whole.view(-1)[start : start + out.numel()].view(out.shape))
