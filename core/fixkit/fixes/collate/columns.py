"""Turns a list of samples into columns, and finds the columns that have a value for each token."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IDS, dotted
from fixkit.fixes.collate.samples import (
    Path,
    as_tensor,
    depth,
    first_leaf,
    is_array,
    is_integer,
    is_mixed,
    is_number,
    is_sequence,
    members,
)

Columns = dict[Any, list[Any]]


def as_samples(samples: Sequence[Any]) -> list[Any]:
    """Return the samples of a batch as a list."""
    if isinstance(samples, Mapping | str | bytes) or not hasattr(samples, "__len__"):
        raise FixkitError(
            f"A batch is a list of samples, not a {type(samples).__name__}. Pass [sample, ...]."
        )
    samples = list(samples)
    if not samples:
        raise FixkitError("The batch is empty. Check the data set, its filters and the sampler.")
    return samples


def top_columns(samples: list[Any]) -> Columns:
    """Return the columns of a batch. Samples that are not dicts get default keys."""
    first = samples[0]
    if all(type(sample) is dict and sample.keys() == first.keys() for sample in samples):
        return {key: [sample[key] for sample in samples] for key in first}
    if members(first) is not None or _is_positional(first):
        return _split(samples, 0, (), 0)
    for number, sample in enumerate(samples):
        if members(sample) is not None:
            raise mismatch(number, (), sample, 0, first)
    leaf = first_leaf(samples)
    if isinstance(leaf, str):
        return {"text": samples}
    tokens = is_sequence(first) and (leaf is ... or is_integer(as_tensor(leaf)))
    return {IDS if tokens else "values": samples}


def sub_columns(values: list[Any], path: Path) -> Columns | None:
    """Return the columns of a field that holds records, or lists of them. None for other fields."""
    for number, value in enumerate(values):
        if (level := _record_level(value)) is not None:
            return _split(values, level, path, number)
    return None


def mismatch(index: int, path: Path, value: Any, other_index: int, other: Any) -> FixkitError:
    """Return the error for two values of one field that cannot share a batch."""
    where = f"Sample {index}, key {dotted(path)}," if path else f"Sample {index}"
    beside = "beside" if index == other_index else f"where sample {other_index} holds"
    return FixkitError(
        f"{where} holds {_described(value)} {beside} {_described(other)}. "
        "Give the field one type and one depth of nesting in every sample."
    )


def _described(value: Any) -> str:
    if value is None:
        return "None"
    if is_array(value):
        return f"an array of shape {list(value.shape)}"
    if is_sequence(value) and len(value):
        return f"a {type(value).__name__} that starts with {_described(value[0])}"
    return f"a value of type {type(value).__name__}"


def _is_positional(sample: Any) -> bool:
    """Whether a sample is like ``(inputs, labels)``, and not one list of ids."""
    if not isinstance(sample, list | tuple) or not sample:
        return False
    if is_number(sample[0]) and is_number(sample[-1]):
        return False
    return isinstance(sample, tuple) or is_mixed(sample)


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


def _split(values: list[Any], level: int, path: Path, example_index: int) -> Columns:
    """Turn lists of records, ``level`` lists deep, into one record of lists."""
    example = values[example_index]
    for below in reversed(range(level)):
        example = next(item for item in example if _record_level(item) == below)
    keys = _named(example) or {}

    def pick(value: Any, level: int, index: int, key: Any) -> Any:
        if level and is_sequence(value):
            return [pick(item, level - 1, index, key) for item in value]
        named = _named(value)
        if level or named is None or (members(value) is None) != (members(example) is None):
            raise mismatch(index, path, value, example_index, values[example_index])
        if len(named) != len(keys) or key not in named:
            raise _different_keys(index, path, named, example_index, keys)
        return named[key]

    if not keys:
        for index, value in enumerate(values):
            if level == 0 and _named(value) != {}:
                pick(value, 0, index, None)
    return {
        key: [pick(value, level, index, key) for index, value in enumerate(values)] for key in keys
    }


def _named(record: Any) -> Mapping[Any, Any] | None:
    if (named := members(record)) is None and isinstance(record, list | tuple):
        return {str(place): item for place, item in enumerate(record)}
    return named


def _different_keys(
    index: int, path: Path, named: Mapping[Any, Any], example_index: int, keys: Mapping[Any, Any]
) -> FixkitError:
    if missing := [key for key in keys if key not in named]:
        seen = f"lacks the key {dotted((*path, missing[0]))}, which sample {example_index} has"
    else:
        extra = next(key for key in named if key not in keys)
        seen = f"has the key {dotted((*path, extra))}, which sample {example_index} lacks"
    return FixkitError(f"Sample {index} {seen}. Give every sample the same keys.")


def has_token_lists(columns: Columns) -> bool:
    """Whether every sample has one list of ``input_ids``."""
    return IDS in columns and all(depth(ids) == 1 for ids in columns[IDS])


def is_per_token(columns: Columns, key: Any) -> bool:
    """Whether a column has a value for each of the ``input_ids`` in every sample."""
    return key in columns and all(
        depth(value) > 0 and len(value) == len(ids) and not isinstance(first_leaf(value), str)
        for value, ids in zip(columns[key], columns[IDS], strict=True)
    )


def per_token_keys(columns: Columns) -> list[Any]:
    """Return the keys of the columns that have a value for each token."""
    return [key for key in columns if is_per_token(columns, key)]


def slice_samples(columns: Columns, cuts: dict[int, slice], keys: list[Any]) -> Columns:
    """Slice the columns ``keys``. ``cuts`` holds the slice of each sample that changes."""
    cut = {
        key: [
            value[cuts[index]] if index in cuts else value
            for index, value in enumerate(columns[key])
        ]
        for key in (keys if cuts else ())
    }
    return {**columns, **cut}


def token_tensor(columns: Columns, key: str, index: int) -> torch.Tensor:
    """Return one sample's value of a column, ``[S]``, or its ids if the column is missing."""
    array = as_tensor(columns.get(key, columns[IDS])[index])
    if array is None or array.ndim != 1:
        raise FixkitError(
            f"Sample {index}, key {key!r}, is not a list of one number for each token."
        )
    return array if array.is_floating_point() else array.long()
