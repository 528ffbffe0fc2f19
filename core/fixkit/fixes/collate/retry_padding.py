"""Finds the ragged fields of a list of samples, and pads them in the containers they came in."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.columns import mismatch
from fixkit.fixes.collate.fields import (
    IDS,
    IGNORE,
    LABELS,
    MASK,
    Role,
    dotted,
    field_role,
    fill_for,
)
from fixkit.fixes.collate.limits import check_padding
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.ragged import Ragged, holds_numbers
from fixkit.fixes.collate.samples import (
    Path,
    align_labels,
    as_tensor,
    copied,
    depth,
    first_leaf,
    is_array,
    is_integer,
    is_mixed,
    is_sequence,
    like,
    members,
    with_items,
    with_members,
    without_extra_nesting,
)


@dataclass(eq=False)
class Field:
    """One field of the samples, and the shape to pad it to.

    Attributes:
        path: The keys that lead to it.
        values: Its value in each sample.
        shape: The largest size along each axis of a sample.
        uneven: Whether its sizes differ.
        reshaped: Whether brackets were dropped from some values, or labels aligned to tokens.
        token_axis: The axis that has a value for each of the ``input_ids``, if any.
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


class PaddingPlan:
    """The fields of a batch, in groups that must be padded together or not at all.

    Attributes:
        groups: The groups that need padding, each under the path of its first field.
        tokens: The fields that have a value for each of the ``input_ids``.
        widened: Whether ``widen`` was called.
        problem: Why some field cannot be padded. It matters only if the collator reads it.
    """

    def __init__(self, samples: list[Any], info: ModelInfo) -> None:
        self._samples = samples
        self._pad_id = info.pad_id
        self.problem: FixkitError | None = None
        columns = dict(self._columns(samples, ()))
        aligned = None
        if (LABELS,) in columns and (MASK,) in columns and not info.encoder_decoder:
            aligned = align_labels(columns[LABELS,], columns[MASK,], IGNORE)
        fields = []
        for path, values in columns.items():
            try:
                fields.append(_field(path, values, aligned if path == (LABELS,) else None))
            except FixkitError as error:
                self.problem = self.problem or error
        fields = [field for field in fields if field.shape]
        self.tokens = _along_tokens(fields, info)
        self.widened = False
        self._align(self.width)

        groups: dict[Any, list[Field]] = {}
        for field in fields:
            follows = field.token_axis is not None
            lengths = tuple(map(len, field.values))
            field.entries = (
                field.token_axis != 0
                and len(set(lengths)) > 1
                and any(_is_entries(value) for value in field.values)
            )
            # A mask goes with its field. Other lengths that agree may do so by chance.
            stem = str(field.key).removesuffix("_mask").removesuffix("_attention")
            stem = stem.removesuffix("_input_ids")
            groups.setdefault(None if follows else (field.path[:-1], stem), []).append(field)
        self.groups = {
            group[0].path: group
            for group in groups.values()
            if any(field.uneven or field.reshaped for field in group)
        }

    @property
    def width(self) -> int:
        """The number of tokens that each sample is padded to."""
        return max((field.shape[field.token_axis or 0] for field in self.tokens), default=0)

    def widen(self, width: int) -> None:
        """Pad the per-token fields to ``width``, which the collator asks for."""
        self.widened = True
        self._align(max(width, self.width))

    def _align(self, width: int) -> None:
        for field in self.tokens:
            axis = field.token_axis or 0
            field.uneven |= field.shape[axis] != width
            field.shape[axis] = width

    def samples(self, fields: Collection[Field], marker: int | None = None) -> list[Any]:
        """Return fresh samples with ``fields`` padded.

        ``marker`` replaces the pad value of integer fields that could become inputs or labels.
        """
        samples = [copied(sample) for sample in self._samples]
        for field in fields:
            fill: Any = fill_for(field.key, self._pad_id)
            leaf = first_leaf(field.values)
            if isinstance(leaf, str):
                fill = ""
            elif marker is not None and field_role(field.key) in (Role.TOKENS, Role.OTHER):
                fill = marker if is_integer(as_tensor(leaf)) else fill
            for index, value in enumerate(field.values):
                even = FieldPadder(field, index, fill, leaf).pad(copied(value), 0)
                samples[index] = _replaced(samples[index], field.path, even)
        return samples

    def _columns(self, values: list[Any], path: Path) -> Iterator[tuple[Path, list[Any]]]:
        records = [_record(value, top=not path) for value in values]
        first = records[0]
        if first is None or any(r is None or r.keys() != first.keys() for r in records):
            if any(members(value) is None for value in values):
                yield path, values
                return
            first = {key: None for key in first or () if all(key in (r or ()) for r in records)}
        for key in first:
            yield from self._columns([(record or {})[key] for record in records], (*path, key))


def _record(value: Any, *, top: bool) -> Any:
    """Return the members of a record, or of a sample like ``(inputs, labels)``."""
    if isinstance(value, list | tuple) and members(value) is None:
        has_parts = any(is_sequence(item) or members(item) is not None for item in value[:8])
        fixed = (top or is_mixed(value)) if has_parts and isinstance(value, tuple) else False
        return dict(enumerate(value)) if fixed or (top and has_parts and is_mixed(value)) else None
    return members(value)


def _field(path: Path, values: list[Any], aligned: list[Any] | None) -> Field:
    if not any(is_sequence(value) for value in values):
        return Field(path, values, [], False, False)
    flat = aligned or without_extra_nesting(values)
    reshaped = any(new is not old for new, old in zip(flat, values, strict=True))
    if holds_numbers(flat, path):
        ragged = Ragged(flat, path)
        if reshaped and aligned is None:
            example = next(new for new, old in zip(flat, values, strict=True) if new is old)
            arrays = [None if type(v) is type(example) else as_tensor(v, wide=False) for v in flat]
            flat = [v if a is None else like(example, a) for v, a in zip(flat, arrays, strict=True)]
        return Field(path, flat, ragged.shape[1:], ragged.padded, reshaped)
    shape, uneven, level = [], False, flat
    while any(is_sequence(value) for value in level):
        if not all(is_sequence(value) for value in level):
            index = next((index for index, v in enumerate(flat) if depth(v) != depth(flat[0])), 0)
            raise mismatch(index, path, flat[index], 0, flat[0])
        sizes = {len(value) for value in level}
        shape.append(max(sizes))
        uneven |= len(sizes) > 1
        level = [item for value in level for item in value]
    check_padding([len(flat), *shape], len(level), flat, path)
    return Field(path, flat, shape, uneven, reshaped)


def _along_tokens(fields: list[Field], info: ModelInfo) -> list[Field]:
    """Find the fields that have one value for each token, and note along which axis."""
    ids = next((field for field in fields if field.key == IDS), None)
    if ids is None:
        return []
    counts = [_last_length(value) for value in ids.values]
    found = []
    for field in fields:
        decoded = str(field.key).startswith("decoder_") or (
            info.encoder_decoder and field_role(field.key) is Role.LABELS
        )
        if decoded or field.path[:-1] != ids.path[:-1]:
            continue
        if isinstance(first_leaf(field.values), str):
            continue
        if len(ids.shape) == 1 and [len(value) for value in field.values] == counts:
            field.token_axis = 0
        elif [_last_length(value) for value in field.values] == counts:
            field.token_axis = len(field.shape) - 1
        else:
            continue
        found.append(field)
    return found


def _last_length(value: Any) -> int:
    while len(value) and is_sequence(value[-1]):
        value = value[-1]
    return len(value)


def _is_entries(value: Any) -> bool:
    if is_array(value) or not len(value):
        return False
    return is_sequence(value[0]) or members(value[0]) is not None


def _replaced(record: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    old = (members(record) or record)[path[0]]
    return with_members(record, {path[0]: _replaced(old, path[1:], value)})


@dataclass
class FieldPadder:
    """Pads one sample's value of a field. ``leaf`` is an example of the field's elements."""

    field: Field
    index: int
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
                f"Sample {self.index}, key {dotted(self.field.path)}, is an empty list, so it "
                "has no entry to pad it with. Drop that sample."
            )
        if axis == self.field.token_axis:
            return with_items(value, items + [self._blank(items[0], axis) for _ in range(missing)])
        # A repeated entry must not be trained on a second time.
        labels = field_role(self.field.key) is Role.LABELS and len(shape) > 1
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
    holds = array.dtype.kind == "f" or np.array(fill).astype(array.dtype).item() == fill
    result = np.full(shape, fill, dtype=array.dtype if holds else "int64")
    if array.size:
        result[place] = array
    return result
