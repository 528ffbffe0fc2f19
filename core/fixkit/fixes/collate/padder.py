"""Pads one field of one sample, keeping the containers that it came in."""

from dataclasses import dataclass
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.arrays import (
    numpy,
)
from fixkit.fixes.collate.names import IDS, Role, dotted, role
from fixkit.fixes.collate.values import Path, copied, is_array, is_sequence, members, with_items


@dataclass(eq=False)
class Field:
    """One field of the samples, and the shape that would make it even.

    Attributes:
        path: The keys that lead to it.
        values: Its value in each sample.
        shape: The largest size along each axis of a sample.
        uneven: Whether its sizes differ.
        reshaped: Whether brackets were dropped from some values, or labels moved under tokens.
        token_axis: The axis that runs along the tokens of ``input_ids``, if any.
        entries: Whether it is a list of entries, and some samples have fewer than others.
    """

    path: Path
    values: list[Any]
    shape: list[int]
    uneven: bool
    reshaped: bool
    token_axis: int | None = None
    entries: bool = False

    @property
    def key(self) -> Any:
        return self.path[-1] if self.path else IDS


@dataclass
class Padder:
    """Pads one sample's value of a field. ``leaf`` shows what the field is made of."""

    field: Field
    row: int
    fill: Any
    leaf: Any

    def pad(self, value: Any, axis: int) -> Any:
        shape = self.field.shape[axis:]
        if not shape:
            return value
        if is_array(value):
            return _padded_array(value, shape, self.fill)
        missing = shape[0] - len(value)
        if len(shape) == 1 and (self.leaf is ... or members(self.leaf) is None):
            return with_items(value, [*value, *[self._scalar()] * missing])
        items = [self.pad(item, axis + 1) for item in value]
        if missing and not items:
            raise FixkitError(
                f"Row {self.row}, key {dotted(self.field.path)}, is an empty list, so it has no "
                "entry to fill it with. Drop that sample."
            )
        if axis == self.field.token_axis:
            return with_items(value, items + [self._blank(items[0], axis) for _ in range(missing)])
        # A repeated entry must not be trained on a second time.
        labels = role(self.field.key) is Role.LABELS and len(shape) > 1
        extra = [
            self._blank(items[0], axis) if labels else copied(items[0]) for _ in range(missing)
        ]
        return with_items(value, extra + items)

    def _blank(self, entry: Any, axis: int) -> Any:
        if is_array(entry):
            return _padded_array(entry[:0], self.field.shape[axis + 1 :], self.fill)
        if not is_sequence(entry):
            return self._scalar()
        return with_items(entry, [self._blank(item, axis + 1) for item in entry])

    def _scalar(self) -> Any:
        if isinstance(self.leaf, torch.Tensor) and self.leaf.ndim == 0:
            return self.leaf.new_tensor(self.fill)
        plain = isinstance(self.leaf, float) or (
            isinstance(self.leaf, bool) and self.fill in (0, 1)
        )
        return type(self.leaf)(self.fill) if plain else self.fill


def _padded_array(array: Any, shape: list[int], fill: int) -> Any:
    """Pad each axis at its end. The dtype is widened only if it cannot hold ``fill``."""
    place = tuple(slice(size) for size in array.shape)
    if isinstance(array, torch.Tensor):
        holds = array.is_floating_point() or torch.tensor(fill).to(array.dtype).item() == fill
        tensor = array.new_full(shape, fill, dtype=array.dtype if holds else torch.long)
        if array.numel():
            tensor[place] = array
        return tensor
    holds = array.dtype.kind == "f" or numpy.array(fill).astype(array.dtype).item() == fill
    result = numpy.full(shape, fill, dtype=array.dtype if holds else "int64")
    if array.size:
        result[place] = array
    return result
