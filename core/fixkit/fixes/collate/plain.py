"""A short cut for the commonest batch: rows of token ids, padded on the right."""

from array import array
from typing import Any

import torch

from fixkit.fixes.collate.arrays import (
    is_ndarray,
)
from fixkit.fixes.collate.limits import check_padding
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, fill_for

_KEYS = frozenset({IDS, MASK, LABELS, "token_type_ids"})


def plain_batch(columns: dict[Any, list[Any]], pad_id: int) -> dict[str, Any] | None:
    """Return what ``lay_out`` would, or None if anything about the rows needs a closer look."""
    if IDS not in columns or not columns.keys() <= _KEYS:
        return None
    lists = {key: [_as_list(value) for value in values] for key, values in columns.items()}
    if not all(row and type(row[0]) is int for rows in lists.values() for row in rows):
        return None
    lengths = list(map(len, lists[IDS]))
    lists.setdefault(MASK, [[1] * length for length in lengths])
    batch = {}
    for key, rows in lists.items():
        sizes = list(map(len, rows))
        check_padding([len(rows), max(sizes)], sum(sizes), rows, (key,))
        try:
            batch[key] = _stacked(rows, fill_for(key, pad_id))
        except (TypeError, OverflowError):
            return None
        if key == MASK and any(row.count(1) != len(row) for row in rows):
            return None
        aligned = sizes == lengths
        if not aligned and (key != LABELS or any(IGNORE in row for row in rows)):
            return None
    return batch


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        value = value.tolist() if value.dtype == torch.long and value.is_cpu else None
    elif is_ndarray(value):
        value = value.tolist() if value.dtype == "int64" else None
    return value if type(value) is list else []


def _stacked(rows: list[list[int]], fill: int) -> torch.Tensor:
    width = max(map(len, rows))
    flat, padding = array("q"), array("q", [fill])
    for row in rows:
        flat.fromlist(row)  # This refuses floats and strings.
        flat.extend(padding * (width - len(row)))
    return torch.frombuffer(flat, dtype=torch.long).view(len(rows), width)
