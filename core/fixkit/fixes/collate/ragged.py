"""A ragged field of numbers across a batch, and its padded tensor, mask and lengths."""

import math
from collections.abc import Collection
from functools import reduce
from typing import Any

import numpy as np
import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.columns import mismatch
from fixkit.fixes.collate.fields import dotted
from fixkit.fixes.collate.limits import check_padding
from fixkit.fixes.collate.samples import (
    NUMBERS,
    Path,
    depth,
    first_leaf,
    is_array,
    is_number,
    is_sequence,
    to_tensor,
    without_extra_nesting,
)

Index = tuple[int, ...]
Extent = list[tuple[int, ...]]


def holds_numbers(values: list[Any], path: Path) -> bool:
    """Whether a field is made of numbers. If not, check that no sample has any."""
    leaves = [(sample, first_leaf(value)) for sample, value in enumerate(values)]
    sample, leaf = next(((sample, leaf) for sample, leaf in leaves if leaf is not ...), (0, 0))
    if is_number(leaf) or is_array(leaf):
        return True

    def check(value: Any, number: int) -> None:
        if is_number(value) or is_array(value):
            raise mismatch(number, path, value, sample, leaf)
        if is_sequence(value):
            for item in value:
                check(item, number)

    for number, value in enumerate(values):
        check(value, number)
    return False


class Ragged:
    """Nested lists and arrays of numbers, one value for each sample.

    Attributes:
        axes: The number of axes in one sample; 0 for scalars.
        shape: The padded shape, batch axis first.
        dtype: A dtype that holds every value.
    """

    def __init__(self, values: list[Any], path: Path) -> None:
        self._path = path
        self._values = values = without_extra_nesting(values)
        filled = [sample for sample, value in enumerate(values) if first_leaf(value) is not ...]
        self._example_index = filled[0] if filled else 0
        self.axes = depth(values[filled[0]]) if filled else max(map(depth, values))
        self.shape = [len(values)] + [0] * self.axes
        self._lists: dict[Index, int] = {}
        self._blocks: dict[Index, torch.Tensor] = {}
        for sample, value in enumerate(values):
            self._read(value, (sample,))
        blocks = list(self._blocks.values())
        if self.axes:
            check_padding(self.shape, sum(block.numel() for block in blocks), values, path)
        dtypes = [block.dtype for block in blocks if block.numel()] or [b.dtype for b in blocks]
        self.dtype = reduce(torch.promote_types, set(dtypes)) if dtypes else torch.long
        self.device = blocks[0].device if blocks else torch.device("cpu")

    @property
    def padded(self) -> bool:
        """Whether the samples need padding."""
        if any(size != self.shape[len(index)] for index, size in self._lists.items()):
            return True
        return any(list(b.shape) != self.shape[len(index) :] for index, b in self._blocks.items())

    @property
    def has_empty_entries(self) -> bool:
        """Whether some inner list is empty, so that a mask cannot tell it from padding."""
        if any(size == 0 and len(index) > 1 for index, size in self._lists.items()):
            return True
        return any(0 in b.shape[len(index) == 1 :] for index, b in self._blocks.items())

    def dtype_for(self, fill: float) -> torch.dtype:
        """Return a dtype that holds every value, and ``fill``."""
        dtype = self.dtype
        if dtype.is_floating_point or dtype.is_complex or not self.axes:
            return dtype
        if isinstance(fill, float) and not fill.is_integer():
            return torch.get_default_dtype()
        if dtype == torch.bool:
            return torch.long if self.padded and fill not in (0, 1) else dtype
        return dtype if torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max else torch.long

    def count(self, number: float) -> int:
        """Count the values that equal ``number``."""
        return sum(int((block == number).sum()) for block in self._blocks.values())

    def extent(self, axis: int) -> Extent:
        """Return each sample's lengths along ``axis``: one length, unless its entries differ."""
        found: list[list[int]] = [[] for _ in range(self.shape[0])]
        for index, size in self._lists.items():
            if len(index) == axis:
                found[index[0]].append(size)
        for index, block in self._blocks.items():
            if (inner := axis - len(index)) >= 0:
                found[index[0]] += [block.shape[inner]] * math.prod(block.shape[:inner])
        return [tuple(sizes[:1] if len(set(sizes)) == 1 else sizes) for sizes in found]

    def dense(
        self, fill: float, left: Collection[int], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Return the padded field. ``left`` holds the axes whose padding comes first.

        By default the dtype is the field's own, widened only if it cannot hold ``fill``.
        """
        fill = fill if self.padded else 0
        dtype = dtype or self.dtype_for(fill)
        result = torch.full(self.shape, fill, dtype=dtype, device=self.device)
        for index, block in self._blocks.items():
            result[self._place(index, block.shape, left)] = block
        return result

    def mask(self, left: Collection[int]) -> torch.Tensor:
        """Return a bool tensor, shaped like the padded field, that is true at real values."""
        result = torch.zeros(self.shape, dtype=torch.bool, device=self.device)
        for index, block in self._blocks.items():
            result[self._place(index, block.shape, left)] = True
        return result

    def lengths(self, left: Collection[int]) -> list[torch.Tensor]:
        """Return the lengths along each axis, in tensors of shape ``[B]``, ``[B, T]`` and so on."""
        result = [
            torch.zeros(self.shape[: axis + 1], dtype=torch.long) for axis in range(self.axes)
        ]
        for index, size in self._lists.items():
            result[len(index) - 1][self._place(index, (), left)] = size
        for index, block in self._blocks.items():
            for inner, size in enumerate(block.shape):
                result[len(index) - 1 + inner][self._place(index, block.shape[:inner], left)] = size
        return result

    def _place(self, index: Index, sizes: Index, left: Collection[int]) -> tuple[Any, ...]:
        place: list[Any] = [
            at + self.shape[axis] - self._lists[index[:axis]] if axis in left else at
            for axis, at in enumerate(index)
        ]
        for axis, size in enumerate(sizes, len(index)):
            start = self.shape[axis] - size if axis in left else 0
            place.append(slice(start, start + size))
        return tuple(place)

    def _read(self, value: Any, index: Index) -> None:
        axes = self.axes + 1 - len(index)
        if is_sequence(value) and axes and (len(value) == 0 and depth(value) == 1):
            self._lists[index] = 0
            if is_array(value) and axes == 1:
                self._blocks[index] = self._tensor(value, index, axes)
        elif is_array(value) or axes == 0 or (axes == 1 and _starts_plain(value)):
            self._blocks[index] = block = self._tensor(value, index, axes)
            for axis, size in enumerate(block.shape, len(index)):
                self.shape[axis] = max(self.shape[axis], size)
        elif is_sequence(value):
            self._lists[index] = len(value)
            self.shape[len(index)] = max(self.shape[len(index)], len(value))
            for at, item in enumerate(value):
                self._read(item, (*index, at))
        else:
            raise self._mismatch(index[0])

    def _tensor(self, value: Any, index: Index, axes: int) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            if value.ndim != axes:
                raise self._mismatch(index[0])
            wide = not (value.dtype.is_signed or value.dtype in (torch.uint8, torch.bool))
            return value.long() if wide else value
        if isinstance(value, np.ndarray) and value.dtype.kind == "O":
            value = value.tolist()
        try:
            tensor = to_tensor(value)
        except OverflowError:
            raise self._too_large(index[0]) from None
        if tensor is None or tensor.ndim != axes:
            raise self._bad_item(value, index[0], axes)
        from_python = not isinstance(first_leaf(value), np.ndarray | np.floating)
        if tensor.is_floating_point() and from_python:
            return tensor.to(torch.get_default_dtype())
        return tensor

    def _bad_item(self, value: Any, sample: int, axes: int) -> FixkitError:
        items = value if axes == 1 and not is_array(value) else [value]
        for item in items:
            if isinstance(item, int) and not -(2**63) <= item < 2**63:
                return self._too_large(sample)
            if items is value and not is_number(item):
                return mismatch(sample, self._path, item, sample, value[0])
        return self._mismatch(sample)

    def _mismatch(self, sample: int) -> FixkitError:
        example = self._example_index
        return mismatch(sample, self._path, self._values[sample], example, self._values[example])

    def _too_large(self, sample: int) -> FixkitError:
        return FixkitError(
            f"Sample {sample}, key {dotted(self._path)}, holds an integer that does not fit in 64 "
            "bits. Store it as a string, or drop the key."
        )


def _starts_plain(value: Any) -> bool:
    return is_sequence(value) and isinstance(value[0], NUMBERS)
