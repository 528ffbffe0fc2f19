"""Finds the bad data that a collator's shape error may be the only sign of.

The checks read *parts*: what the collator made of each sample alone. So a column that it drops or
converts is never blamed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fixkit.common.rng import preserve_rng_state
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS, Role, field_role
from fixkit.fixes.collate.samples import (
    Path,
    as_tensor,
    copied,
    depth,
    is_array,
    is_integer,
    is_number,
    is_numeric,
    is_sequence,
    like,
    members,
    same,
    with_members,
)
from fixkit.fixes.collate.shapes import field_name

Column = list[tuple[int, Any]]
"""The values of one field, each with the index of its sample."""


def check_parts(parts: Sequence[Any], samples: Sequence[Any]) -> None:
    """Stop at a missing field, or at one that is empty, not finite, or of another type or rank."""
    arities = [len(s) for s in samples if isinstance(s, tuple) and not all(map(is_number, s))]
    if len(arities) == len(samples) and (odd := _odd_one(arities)) is not None:
        raise FixkitError(
            f"Sample {odd[0]} of the batch has {arities[odd[0]]} members, and sample {odd[1]} has "
            f"{arities[odd[1]]}. Give every sample the same members."
        )
    readable = members(parts[0]) is not None or is_sequence(parts[0])
    _check(list(enumerate(parts if readable else samples)), ())
    for index, part in enumerate(parts):
        named = members(part) or {}
        tokens = token_count(named.get(IDS))
        for key in (MASK, POSITIONS, "token_type_ids"):
            value = named.get(key)
            flat = all(getattr(v, "ndim", 2) == 2 for v in (value, named.get(IDS)))
            if flat and tokens is not None and token_count(value) not in (None, tokens):
                raise misaligned(index, key, token_count(value) or 0, tokens)


def _check(column: Column, path: Path) -> None:
    kinds = [_kind(value) for _, value in column]
    if len(set(kinds)) > 1 and path and field_role(path[-1]) is Role.LABELS:
        # Some data sets hold [[1, 2]] in one sample and [1, 2] in the next.
        column = [(index, without_brackets(value)) for index, value in column]
        kinds = [_kind(value) for _, value in column]
    indices, values = [index for index, _ in column], [value for _, value in column]
    if (odd := _odd_one(kinds)) is not None:
        if path and not any(map(_has_numbers, values)):
            return
        raise _bad(
            indices[odd[0]],
            path,
            f"holds {kinds[odd[0]]}, where sample {indices[odd[1]]} holds {kinds[odd[1]]}",
        )
    if members(values[0]) is not None:
        _check_records(column, path)
    elif is_array(values[0]) or is_number(values[0]):
        _check_numbers(column, path)
    elif is_sequence(values[0]):
        _check_lists(column, path)


def _check_records(column: Column, path: Path) -> None:
    records = [(index, members(value) or {}) for index, value in column]
    for key in dict.fromkeys(key for _, record in records for key in record):
        held = [(index, record[key]) for index, record in records if key in record]
        if len(held) < len(records) and any(_has_numbers(value) for _, value in held):
            lacking = next(index for index, record in records if key not in record)
            raise _bad(lacking, (*path, key), f"is missing or None, unlike in sample {held[0][0]}")
        _check(held, (*path, key))


def _check_numbers(column: Column, path: Path) -> None:
    arrays = [
        (i, value if isinstance(value, torch.Tensor) else as_tensor(value)) for i, value in column
    ]
    filled = any(array is not None and array.numel() for _, array in arrays)
    for index, array in arrays:
        if array is None or array.layout is not torch.strided or array.is_nested:
            continue
        if filled and not array.numel():
            raise _bad(index, path, "is empty")
        # An additive mask or a log-probability may be -inf.
        if array.is_floating_point() and not bool((array < torch.inf).all()):
            raise _bad(index, path, "holds NaN or infinity")


def _check_lists(column: Column, path: Path) -> None:
    if path and field_role(path[-1]) is Role.LABELS and len({depth(v) for _, v in column}) > 1:
        column = [(index, without_brackets(value)) for index, value in column]
    lengths = [len(value) for _, value in column]
    if not all(lengths) and any(_has_numbers(value) for _, value in column):
        raise _bad(column[lengths.index(0)][0], path, "is empty")
    if len(set(lengths)) == 1 and lengths[0] <= 16:  # It may be like (inputs, labels).
        for place in range(lengths[0]):
            _check([(i, value[place]) for i, value in column], path or (place,))
    elif items := [(index, item) for index, value in column for item in value]:
        _check(items, path)


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor) or is_array(value) or is_number(value):
        array = value if isinstance(value, torch.Tensor) else as_tensor(value)
        if array is None:
            return "numbers"
        numbers = "integers" if is_integer(array) else "floats"
        numbers = "booleans" if array.dtype is torch.bool else numbers
        return f"{numbers} of rank {array.ndim} once collated"
    if members(value) is not None:
        return "named fields"
    if is_sequence(value):
        return "text" if len(value) == 1 and isinstance(value[0], str) else "a list"
    return "None" if value is None else "text" if isinstance(value, str) else "an object"


def _has_numbers(value: Any) -> bool:
    named = members(value)
    return is_numeric(value) if named is None else any(map(_has_numbers, named.values()))


def _odd_one(kinds: list[Any]) -> tuple[int, int] | None:
    """Return the places of a kind that is not the usual one, and of one that is."""
    counts = Counter(kinds)
    if len(counts) == 1:
        return None
    usual = counts.most_common(1)[0][0]
    return next(at for at, kind in enumerate(kinds) if kind != usual), kinds.index(usual)


def _bad(index: int, path: Path, problem: str) -> FixkitError:
    where = f"Sample {index} of the batch" + (f", field {field_name(path)!r}," if path else "")
    return FixkitError(f"{where} {problem}. Correct that sample, or drop it.")


def misaligned(index: int, key: str, count: int, tokens: int) -> FixkitError:
    """Return the error for a field that should have one value for each token."""
    return FixkitError(
        f"Sample {index} of the batch, field {key!r}, has {count} values for {tokens} tokens. "
        "Padding would hide that. Give it one for each token, with -100 for a token with no label."
    )


def without_brackets(value: Any) -> Any:
    """Drop the axes of size 1 that lie between a part's batch axis and its last axis."""
    while isinstance(value, list | tuple) and len(value) == 1:
        inner = value[0]
        if not (isinstance(inner, list | tuple) or getattr(inner, "ndim", 0) > 1):
            break
        value = inner
    while is_array(value) and value.ndim > 2 and value.shape[1] == 1:
        value = value[:, 0]
    return value


def token_count(value: Any) -> int | None:
    """Return the length of a part's field: ``[1, S, ...]``, or a list of S tensors ``[1]``."""
    value = without_brackets(value)
    if is_array(value):
        return int(value.shape[1]) if value.ndim > 1 and len(value) == 1 else None
    transposed = isinstance(value, list) and value and getattr(value[0], "shape", None) == (1,)
    return len(value) if transposed else None


class LabelLengths:
    """Tells labels that are misaligned with their tokens from labels with a length of their own.

    The latter belong to a decoder, or to a step that joins them to the ids. They show themselves by
    a batch that mostly disagrees, and in its width too, on which a per-token loss would raise.
    """

    def __init__(self) -> None:
        self._own_length = False

    def problem(
        self, parts: Sequence[Any], fill: Mapping[str, float], *, per_token: bool
    ) -> FixkitError | None:
        """Return the error for a sample whose labels seem misaligned, or None."""
        key, rows = _label_lengths(parts, fill)
        wrong = [index for index, (count, tokens) in enumerate(rows) if count not in tokens]
        if not wrong or self._own_length:
            return None
        counts = [count for count, _ in rows]
        if not per_token:
            same_width = any(max(counts) == max(t[at] for _, t in rows) for at in (0, -1))
            if not same_width and (2 * len(wrong) > len(rows) or len(set(counts)) == 1):
                self._own_length = True
                return None
        return misaligned(wrong[0], key, counts[wrong[0]], rows[wrong[0]][1][-1])


def _label_lengths(
    parts: Sequence[Any], fill: Mapping[str, float]
) -> tuple[str, list[tuple[int, list[int]]]]:
    """Return the labels' key, and each part's number of labels and of tokens, padded and real."""
    records = [
        members(part) or (dict(enumerate(part)) if isinstance(part, list | tuple) else {})
        for part in parts
    ]
    first = records[0]
    keys = [key for key in first if key in (LABELS, "label", "label_ids")]
    keys += [key for key in first if fill.get(str(key)) == IGNORE]
    inputs = [IDS] if IDS in first else [k for k in first if str(k) in fill and k not in keys]
    if not keys or not inputs or any(str(key).startswith("decoder_") for key in first):
        return "", []
    rows = []
    for record in records:
        count, tokens = token_count(record.get(keys[0])), token_count(record.get(inputs[0]))
        if count is None or tokens is None:
            return "", []
        mask = as_tensor(record.get(MASK)) if is_array(record.get(MASK)) else None
        rows.append((count, [tokens] if mask is None else [tokens, int(mask.count_nonzero())]))
    return str(keys[0]), rows


def check_labels_are_kept(
    collate_fn: Callable[[Any], Any], parts: Sequence[Any], samples: Sequence[Any]
) -> None:
    """Stop if the collator trains on labels of its own, whatever labels a sample has."""
    for index, (part, sample) in enumerate(zip(parts, samples, strict=True)):
        own = (members(sample) or {}).get(LABELS)
        given, made = as_tensor(own), _labels_of(part)
        if given is None or made is None or not given.ndim or not is_integer(given):
            continue
        given_tokens, made_tokens = given[given != IGNORE], made[made != IGNORE]
        if len(made_tokens) <= len(given_tokens) and torch.isin(made_tokens, given_tokens).all():
            continue
        other = like(own, torch.full_like(given, IGNORE if len(given_tokens) else 0))
        results = []
        for labels in (own, other):
            with preserve_rng_state(), contextlib.suppress(Exception):  # Then it reads them.
                results.append(
                    _labels_of(collate_fn([copied(with_members(sample, {LABELS: labels}))]))
                )
        if len(results) == 2 and same(*results):
            raise FixkitError(
                f"Sample {index} of the batch has {LABELS!r}, which the collator discards: it "
                f"would train on {len(made_tokens)} tokens of its choice, not the "
                f"{len(given_tokens)} given. Use one that keeps them, such as "
                "DataCollatorForSeq2Seq, or drop the field."
            )
        return  # It reads them.


def _labels_of(part: Any) -> Any:
    labels = (members(part) or {}).get(LABELS)
    return as_tensor(labels) if is_array(labels) else None
