"""Pads the fields of samples that ``collate.fill`` names, for the user's collator to stack."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fixkit.fixes.collate.bad_data import without_brackets
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, Role, field_role
from fixkit.fixes.collate.ragged import Ragged
from fixkit.fixes.collate.samples import (
    Path,
    as_tensor,
    copied,
    is_array,
    is_numeric,
    is_sequence,
    like,
    members,
    same,
    with_items,
    with_members,
    without_extra_nesting,
)
from fixkit.fixes.collate.shapes import are_records, field_name, fields_of


class SamplePadder:
    """Pads samples in the containers that they came in.

    Args:
        fill: The pad value of each field, by its name or its dotted path.
        repeat_entries: Whether a short list of entries is padded at the front with its first.
    """

    def __init__(self, fill: Mapping[str, float], repeat_entries: bool) -> None:
        self._fill = fill
        self._repeat_entries = repeat_entries

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        """Return padded copies of the samples."""
        return self._pad([copied(sample) for sample in samples], (), None)

    def _pad(self, values: list[Any], path: Path, tokens: list[int] | None) -> list[Any]:
        if are_records(values, path):
            return self._pad_records(values, path)
        if not all(map(is_sequence, values)):
            return values
        fill = self._fill.get(field_name(path), self._fill.get(field_name(path[-1:])))
        labels = bool(path) and field_role(path[-1]) is Role.LABELS
        if labels and fill is not None:
            values = _unnested(values)
        lengths = list(map(len, values))
        entries = all(_is_entries(value) for value in values)
        if entries and not (lengths == tokens and fill is not None):
            if len(set(lengths)) > 1 and not self._repeat_entries:
                return values
            return self._pad_entries(values, path, fill if labels else None)
        if fill is None or not all(map(is_numeric, values)):
            return values
        field = Ragged(values, path or (0,))
        if not field.padded:
            return values
        return list(map(_extended, values, field.dense(fill, ())))

    def _pad_records(self, values: list[Any], path: Path) -> list[Any]:
        records = [fields_of(value) for value in values]
        ids: list[Any] = [record.get(IDS) for record in records]
        flat = all(is_sequence(value) and not _is_entries(value) for value in ids)
        tokens = [len(value) for value in ids] if flat else None
        columns = {
            key: self._pad([record[key] for record in records], (*path, key), tokens)
            for key in records[0]
            if all(key in record for record in records)
        }
        return [
            with_members(value, {key: column[index] for key, column in columns.items()})
            for index, value in enumerate(values)
        ]

    def _pad_entries(self, values: list[Any], path: Path, ignore: float | None) -> list[Any]:
        """Pad the entries to one shape, and the lists at the front, so ``[-1]`` stays the last."""
        flat = iter(self._pad([entry for value in values for entry in value], path, None))
        count, result = max(map(len, values)), []
        for value in values:
            own = [next(flat) for _ in value]
            extra = own[0]
            if ignore is not None and (first := as_tensor(extra)) is not None:
                extra = like(extra, torch.full_like(first, ignore))  # Do not train on it twice.
            result.append(
                with_items(value, [*(copied(extra) for _ in range(count - len(own))), *own])
            )
        return result


def _is_entries(value: Any) -> bool:
    if is_array(value) or not len(value):
        return False
    return is_sequence(value[0]) or members(value[0]) is not None


def _unnested(values: list[Any]) -> list[Any]:
    """Drop extra brackets, and give those values the container of one that had none."""
    flat = without_extra_nesting(values)
    example = next(new for new, old in zip(flat, values, strict=True) if new is old)
    arrays = [None if type(new) is type(example) else as_tensor(new) for new in flat]
    return [new if a is None else like(example, a) for new, a in zip(flat, arrays, strict=True)]


def _extended(value: Any, row: torch.Tensor) -> Any:
    """Return a padded ``row`` in the containers of ``value``, whose own numbers stay exact."""
    if is_array(value):
        return like(value, row)
    rest = row[len(value) :]
    if row.ndim == 1:
        return with_items(value, [*value, *(rest if is_array(value[0]) else rest.tolist())])
    own = [_extended(item, part) for item, part in zip(value, row, strict=False)]
    return with_items(value, [*own, *(like(value[0], part) for part in rest)])


def changed_fields(parts: Sequence[Any], batch: Any, fill: Mapping[str, float]) -> set[Any]:
    """Return the arrays in ``batch`` whose rows are not those of ``parts``, followed by padding.

    Padding in labels or in a mask must be their own pad value, and not one copied from the ids.
    """
    changed = set()
    for key, whole in fields_of(batch).items():
        rows: list[Any] = [fields_of(part).get(key) for part in parts]
        if not all(is_array(value) and value.ndim for value in (whole, *rows)):
            continue
        if field_role(key) is Role.LABELS:
            whole, rows = without_brackets(whole), [without_brackets(row) for row in rows]
        if len(whole) != len(rows) or any(len(r) != 1 or r.ndim != whole.ndim for r in rows):
            continue
        padding = fill.get(str(key), {LABELS: IGNORE, MASK: 0}.get(key))
        if not all(_starts_with(*pair, padding) for pair in zip(whole, rows, strict=True)):
            changed.add(key)
    return changed


def _starts_with(padded: Any, part: Any, padding: float | None) -> bool:
    row, own = torch.as_tensor(padded), torch.as_tensor(part)[0]
    place = tuple(map(slice, own.shape))
    if not same(row[place], own):
        return False
    if padding is None or row.shape == own.shape:
        return True
    rest = row != padding
    rest[place] = False
    return not rest.any()
