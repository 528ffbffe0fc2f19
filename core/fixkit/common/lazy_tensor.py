"""A stored tensor that is read on demand, a block at a time, and a rank's shard of it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import torch

from fixkit.common.tensors import view_key

BLOCK = 1 << 21
"""How many values are read at a time."""


@dataclasses.dataclass(frozen=True)
class ShardRegion:
    """The values of a tensor that one rank holds.

    Attributes:
        box: The indices along each dimension.
        start: Under FSDP1, the box is flattened, and the rank holds a slice that starts here.
        strides: How the box was laid out when it was flattened, unless row-major.
    """

    box: tuple[range, ...]
    start: int | None = None
    strides: tuple[int, ...] | None = None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of the box."""
        return tuple(map(len, self.box))

    def is_contiguous_in(self, shape: Sequence[int]) -> bool:
        """Whether it is one slice of a row-major tensor of this shape, once that is flattened."""
        return self.sizes[1:] == tuple(shape[1:]) and self.strides is None


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    """One tensor of a source. Its values are read on demand.

    Attributes:
        key: Its name in the source.
        shape: Its shape.
        dtype: Its dtype in the source.
        identity: Equal for two keys that were one tensor when they were saved.
        copy_into: Fills a tensor with its values in row-major order, from a flat index on.
        storage: The address of its storage, if it is in memory.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    identity: Hashable
    copy_into: Callable[[torch.Tensor, int], object]
    storage: int = 0

    @classmethod
    def of(cls, key: str, tensor: torch.Tensor) -> "LazyTensor":
        """Wrap an unsharded tensor that is in memory."""
        address = tensor.untyped_storage().data_ptr()
        copy = partial(_copy_from_memory, tensor.detach())
        return cls(key, tuple(tensor.shape), tensor.dtype, view_key(tensor), copy, address)

    def blocks(self, multiple: int = 1) -> Iterator[torch.Tensor]:
        """Yield its values in flat pieces, each a whole ``multiple`` long."""
        count, step = math.prod(self.shape), max(1, BLOCK // multiple) * multiple
        for start in range(0, count, step):
            values = torch.empty(min(step, count - start), dtype=self.dtype, device="cpu")
            self.copy_into(values, start)
            yield values

    def read(self) -> torch.Tensor:
        """Return all its values, on the CPU."""
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(values, 0)
        return values

    def read_region(self, region: ShardRegion, out: torch.Tensor) -> torch.Tensor:
        """Fill ``out`` with the values of ``region``, and return it."""
        if out.numel() == 0:
            return out
        sizes, row = region.sizes, math.prod(self.shape[1:])
        first = region.box[0].start * row if sizes else 0
        if region.is_contiguous_in(self.shape):
            self.copy_into(out, first + (region.start or 0))
        elif region.start is not None:
            strides = region.strides
            box = out.new_empty_strided(sizes, strides) if strides else out.new_empty(sizes)
            self.read_region(ShardRegion(region.box), box)
            out.copy_(box.as_strided((out.numel(),), (1,), region.start))
        else:
            columns = tuple(slice(indices.start, indices.stop) for indices in region.box[1:])
            for rows in out.split(max(1, BLOCK // row)):
                block = torch.empty((len(rows), *self.shape[1:]), dtype=self.dtype, device="cpu")
                self.copy_into(block, first)
                rows.copy_(block[(slice(None), *columns)])
                first += block.numel()
        return out

    def resized_to(self, shape: Sequence[int], dtype: torch.dtype) -> "LazyTensor":
        """Extend it as the tokenizer fix extends an embedding: new entries are the mean entry.

        It is returned as it is unless ``shape`` is longer in just one dimension.
        """
        shape = tuple(shape)
        if len(shape) != len(self.shape):
            return self
        dims = [dim for dim, size in enumerate(shape) if size != self.shape[dim]]
        if len(dims) != 1 or shape[dims[0]] < self.shape[dims[0]]:
            return self
        if dims == [0]:
            copy = partial(_copy_with_mean_rows, self, dtype)
        else:
            copy = partial(_copy_with_mean_along, self, dtype, dims[0], shape[dims[0]])
        return dataclasses.replace(self, shape=shape, copy_into=copy)


def _copy_from_memory(values: torch.Tensor, out: torch.Tensor, start: int) -> None:
    if out.shape != values.shape:
        values = values.reshape(-1)[start : start + out.numel()].view(out.shape)
    out.copy_(values)


def _copy_with_mean_rows(
    stored: LazyTensor, dtype: torch.dtype, out: torch.Tensor, start: int
) -> None:
    with flat_view(out) as flat:
        old = min(len(flat), max(0, math.prod(stored.shape) - start))
        if old:
            stored.copy_into(flat[:old], start)
        if old < len(flat):
            row = math.prod(stored.shape[1:])
            total = torch.zeros(row, dtype=torch.float64, device="cpu")
            for block in stored.blocks(row):
                total += block.view(-1, row).to(dtype).sum(0, dtype=torch.float64)
            columns = torch.arange(start + old, start + len(flat), device="cpu") % row
            flat[old:].copy_((total / stored.shape[0])[columns])


def _copy_with_mean_along(
    stored: LazyTensor, dtype: torch.dtype, dim: int, size: int, out: torch.Tensor, start: int
) -> None:
    old = stored.read().to(dtype)
    mean = old.mean(dim, keepdim=True, dtype=torch.float64).to(dtype)
    extended = torch.cat([old, mean.repeat_interleave(size - old.shape[dim], dim)], dim)
    _copy_from_memory(extended, out, start)


@contextlib.contextmanager
def flat_view(out: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a 1-D tensor whose values end up in ``out``."""
    flat = out.view(-1) if out.is_contiguous() else out.new_empty(out.numel())
    yield flat
    if not out.is_contiguous():
        out.copy_(flat.view(out.shape))
