"""Finds the fields in which samples differ in shape."""

from collections.abc import Sequence
from statistics import median_low
from typing import Any

from fixkit.fixes.collate.samples import (
    ARRAYS,
    Path,
    is_number,
    is_sequence,
    members,
    with_members,
)


def field_name(path: Path) -> str:
    """Return a field's name as ``collate.fill`` spells it. A sample that is one array is ``0``."""
    return ".".join(map(str, path)) or "0"


def fields_of(batch: Any) -> dict[Any, Any]:
    """Return the members of a batch or a sample, by key or by position. One array is member 0."""
    if (named := members(batch)) is not None:
        return dict(named)
    return dict(enumerate(batch)) if isinstance(batch, list | tuple) else {0: batch}


def are_records(values: Sequence[Any], path: Path) -> bool:
    """Whether the values have members: by name, or by position as in ``(inputs, labels)``."""
    if all(members(value) is not None for value in values):
        return True
    kinds = tuple if path else (list, tuple)
    return all(
        isinstance(value, kinds)
        and len(value) == len(values[0]) > 0
        and not all(map(is_number, value))
        for value in values
    )


def ragged_fields(values: Sequence[Any], path: Path = ()) -> list[str]:
    """Return the names of the fields whose shapes differ between the samples, or the parts."""
    if not are_records(values, path):
        first = _shape(values[0])
        return [field_name(path)] if any(_shape(value) != first for value in values[1:]) else []
    columns = _columns(values)
    return [name for key in columns for name in ragged_fields(columns[key], (*path, key))]


def evened(samples: Sequence[Any]) -> list[Any] | None:
    """Return the samples, all with the ragged fields of a typical one. None if there are none."""
    if not ragged_fields(samples):
        return None
    if not are_records(samples, ()):
        return [samples[_median(samples)]] * len(samples)
    ragged = {key: own for key, own in _columns(samples).items() if ragged_fields(own, (key,))}
    index = _median(next(iter(ragged.values())))
    typical = {key: column[index] for key, column in ragged.items()}
    return [with_members(sample, typical) for sample in samples]


def _median(values: Sequence[Any]) -> int:
    """Return the index of a value of median length. Copies of an outlier might not fit."""
    lengths = [len(value) if is_sequence(value) else 0 for value in values]
    return lengths.index(median_low(lengths))


def _columns(values: Sequence[Any]) -> dict[Any, list[Any]]:
    records = [fields_of(value) for value in values]
    shared = [key for key in records[0] if all(key in record for record in records)]
    return {key: [record[key] for record in records] for key in shared}


def _shape(value: Any) -> Any:
    if isinstance(value, ARRAYS):
        return getattr(value, "is_nested", False) or tuple(value.shape)
    if (named := members(value)) is not None:
        return {key: _shape(member) for key, member in named.items()}
    if not is_sequence(value):
        return ()
    if not len(value) or isinstance(value[0], int | float | str):
        return (len(value),)
    return [_shape(item) for item in value]
