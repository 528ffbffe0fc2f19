"""Turns the rows of a batch into columns, and names the row and key that do not fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.arrays import (
    as_tensor,
    is_integer,
)
from fixkit.fixes.collate.names import IDS, dotted
from fixkit.fixes.collate.values import (
    Path,
    first_leaf,
    is_array,
    is_mixed,
    is_number,
    is_sequence,
    members,
)

Columns = dict[Any, list[Any]]


def as_rows(rows: Sequence[Any]) -> list[Any]:
    """Return the samples of a batch as a list."""
    if isinstance(rows, Mapping | str | bytes) or not hasattr(rows, "__len__"):
        raise FixkitError(
            f"A batch is a list of samples, not a {type(rows).__name__}. Pass [sample, ...]."
        )
    rows = list(rows)
    if not rows:
        raise FixkitError("The batch is empty. Check the data set, its filters and the sampler.")
    return rows


def top_columns(rows: list[Any]) -> Columns:
    """Return the columns of a batch. Rows that have no keys are given some."""
    first = rows[0]
    if all(type(row) is dict and row.keys() == first.keys() for row in rows):
        return {key: [row[key] for row in rows] for key in first}
    if members(first) is not None or _is_positional_row(first):
        return _split(rows, 0, (), 0)
    for number, row in enumerate(rows):
        if members(row) is not None:
            raise mismatch(number, (), row, 0, first)
    leaf = first_leaf(rows)
    if isinstance(leaf, str):
        return {"text": rows}
    tokens = is_sequence(first) and (leaf is ... or is_integer(as_tensor(leaf)))
    return {IDS if tokens else "values": rows}


def sub_columns(values: list[Any], path: Path) -> Columns | None:
    """Return the columns of a field that holds records, or lists of them. None for other fields."""
    for number, value in enumerate(values):
        if (level := _record_level(value)) is not None:
            return _split(values, level, path, number)
    return None


def mismatch(row: int, path: Path, value: Any, other_row: int, other: Any) -> FixkitError:
    """Return the error for two values of one field that cannot share a batch."""
    where = f"Row {row}, key {dotted(path)}," if path else f"Row {row}"
    beside = "beside" if row == other_row else f"where row {other_row} holds"
    return FixkitError(
        f"{where} holds {_described(value)} {beside} {_described(other)}. "
        "Give the field one type and one depth of nesting in every row."
    )


def _described(value: Any) -> str:
    if value is None:
        return "None"
    if is_array(value):
        return f"an array of shape {list(value.shape)}"
    if is_sequence(value) and len(value):
        return f"a {type(value).__name__} that starts with {_described(value[0])}"
    return f"a value of type {type(value).__name__}"


def _is_positional_row(row: Any) -> bool:
    """Whether a row is like ``(inputs, target)``, and not one list of ids."""
    if not isinstance(row, list | tuple) or not row:
        return False
    if is_number(row[0]) and is_number(row[-1]):
        return False
    return isinstance(row, tuple) or is_mixed(row)


def _record_level(value: Any) -> int | None:
    """Return how many lists deep the first record lies in ``value``."""
    if members(value) is not None or (isinstance(value, tuple) and is_mixed(value)):
        return 0
    if is_array(value) or not is_sequence(value):
        return None
    for item in value:
        if (level := _record_level(item)) is not None:
            return level + 1
        if first_leaf(item) is not ...:
            break
    return None


def _split(values: list[Any], level: int, path: Path, model_row: int) -> Columns:
    """Turn lists of records, ``level`` lists deep, into one record of lists."""
    model = values[model_row]
    for below in reversed(range(level)):
        model = next(item for item in model if _record_level(item) == below)
    keys = _named(model) or {}

    def pick(value: Any, level: int, row: int, key: Any) -> Any:
        if level and is_sequence(value):
            return [pick(item, level - 1, row, key) for item in value]
        named = _named(value)
        if level or named is None or (members(value) is None) != (members(model) is None):
            raise mismatch(row, path, value, model_row, values[model_row])
        if len(named) != len(keys) or key not in named:
            raise _different_keys(row, path, named, model_row, keys)
        return named[key]

    if not keys:
        for row, value in enumerate(values):
            if level == 0 and _named(value) != {}:
                pick(value, 0, row, None)
    return {key: [pick(value, level, row, key) for row, value in enumerate(values)] for key in keys}


def _named(record: Any) -> Mapping[Any, Any] | None:
    if (named := members(record)) is None and isinstance(record, list | tuple):
        return {str(place): item for place, item in enumerate(record)}
    return named


def _different_keys(
    row: int, path: Path, named: Mapping[Any, Any], model_row: int, keys: Mapping[Any, Any]
) -> FixkitError:
    if missing := [key for key in keys if key not in named]:
        seen = f"lacks the key {dotted((*path, missing[0]))}, which row {model_row} has"
    else:
        extra = next(key for key in named if key not in keys)
        seen = f"has the key {dotted((*path, extra))}, which row {model_row} lacks"
    return FixkitError(f"Row {row} {seen}. Give every row the same keys.")
