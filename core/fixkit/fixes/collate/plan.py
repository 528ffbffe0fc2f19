"""Works out which fields of a batch are uneven, and what would make them even."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate import names
from fixkit.fixes.collate.arrays import (
    as_tensor,
    is_integer,
)
from fixkit.fixes.collate.columns import mismatch
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.limits import check_padding
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, Role, role
from fixkit.fixes.collate.padder import Field, Padder
from fixkit.fixes.collate.ragged import Ragged, holds_numbers
from fixkit.fixes.collate.values import (
    Path,
    copied,
    depth,
    first_leaf,
    is_array,
    is_mixed,
    is_sequence,
    like,
    members,
    spread_labels,
    unwrapped,
    with_members,
)


class Plan:
    """The fields of a batch, in groups that must be padded together or not at all.

    Attributes:
        groups: The groups that are not even, each under the path of its first field.
        tokens: The fields that run along ``input_ids``.
        widened: Whether ``widen`` was called.
        problem: Why some field cannot be made even. It matters only if the collator reads it.
    """

    def __init__(self, samples: list[Any], facts: Facts) -> None:
        self._samples = samples
        self._pad_id = facts.pad_id
        self.problem: FixkitError | None = None
        columns = dict(self._columns(samples, ()))
        spread = None
        if (LABELS,) in columns and (MASK,) in columns and not facts.encoder_decoder:
            spread = spread_labels(columns[LABELS,], columns[MASK,], IGNORE)
        fields = []
        for path, values in columns.items():
            try:
                fields.append(_field(path, values, spread if path == (LABELS,) else None))
            except FixkitError as error:
                self.problem = self.problem or error
        fields = [field for field in fields if field.shape]
        self.tokens = _along_tokens(fields, facts)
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
        """Pad the fields that run along the tokens to ``width``, which the collator asks for."""
        self.widened = True
        self._align(max(width, self.width))

    def _align(self, width: int) -> None:
        for field in self.tokens:
            axis = field.token_axis or 0
            field.uneven |= field.shape[axis] != width
            field.shape[axis] = width

    def samples(self, fields: Collection[Field], marker: int | None = None) -> list[Any]:
        """Return fresh samples with ``fields`` made even.

        ``marker`` replaces the fill of the integer fields that could end up as inputs or labels.
        """
        samples = [copied(sample) for sample in self._samples]
        for field in fields:
            fill: Any = names.fill_for(field.key, self._pad_id)
            leaf = first_leaf(field.values)
            if isinstance(leaf, str):
                fill = ""
            elif marker is not None and role(field.key) in (Role.TOKENS, Role.OTHER):
                fill = marker if is_integer(as_tensor(leaf)) else fill
            for row, value in enumerate(field.values):
                even = Padder(field, row, fill, leaf).pad(copied(value), 0)
                samples[row] = _replaced(samples[row], field.path, even)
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
    """Return the members of a record, or of a sample like ``(inputs, target)``."""
    if isinstance(value, list | tuple) and members(value) is None:
        has_parts = any(is_sequence(item) or members(item) is not None for item in value[:8])
        fixed = (top or is_mixed(value)) if has_parts and isinstance(value, tuple) else False
        return dict(enumerate(value)) if fixed or (top and has_parts and is_mixed(value)) else None
    return members(value)


def _field(path: Path, values: list[Any], spread: list[Any] | None) -> Field:
    if not any(is_sequence(value) for value in values):
        return Field(path, values, [], False, False)
    flat = spread or unwrapped(values)
    reshaped = any(new is not old for new, old in zip(flat, values, strict=True))
    if holds_numbers(flat, path):
        ragged = Ragged(flat, path)
        if reshaped and spread is None:
            model = next(new for new, old in zip(flat, values, strict=True) if new is old)
            arrays = [None if type(v) is type(model) else as_tensor(v, wide=False) for v in flat]
            flat = [v if a is None else like(model, a) for v, a in zip(flat, arrays, strict=True)]
        return Field(path, flat, ragged.shape[1:], ragged.padded, reshaped)
    shape, uneven, level = [], False, flat
    while any(is_sequence(value) for value in level):
        if not all(is_sequence(value) for value in level):
            row = next((row for row, v in enumerate(flat) if depth(v) != depth(flat[0])), 0)
            raise mismatch(row, path, flat[row], 0, flat[0])
        sizes = {len(value) for value in level}
        shape.append(max(sizes))
        uneven |= len(sizes) > 1
        level = [item for value in level for item in value]
    check_padding([len(flat), *shape], len(level), flat, path)
    return Field(path, flat, shape, uneven, reshaped)


def _along_tokens(fields: list[Field], facts: Facts) -> list[Field]:
    """Find the fields that have one value for each token, and note along which axis."""
    ids = next((field for field in fields if field.key == IDS), None)
    if ids is None:
        return []
    counts = [_last_length(value) for value in ids.values]
    found = []
    for field in fields:
        decoded = str(field.key).startswith("decoder_") or (
            facts.encoder_decoder and role(field.key) is Role.LABELS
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
