"""The limits on a sample and on a batch. They are far above any real use."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import dotted
from fixkit.fixes.collate.samples import Path, members

MAX_DEPTH = 32
"""The most lists and records that may lie inside each other, the sample itself included."""

MAX_VALUES = 2**28
"""The most values that one sample's lists may hold, and that padding may add to one field."""

_FLAT = frozenset({int, float, bool, str, bytes, type(None)})


def check_samples(samples: Sequence[Any]) -> None:
    """Refuse a sample that is nested too deeply, contains itself, or is too large to walk."""
    for index, sample in enumerate(samples):
        _measure(sample, 1, index, (), {})


def check_padding(shape: Sequence[int], real: int, values: Sequence[Any], path: Path) -> None:
    """Refuse to pad ``values``, which hold ``real`` numbers in all, to ``shape``."""
    # An axis of size 0 holds no values, but the lengths along the axes before it are still kept.
    size = math.prod(filter(None, shape))
    if size - real > MAX_VALUES:
        index = max(range(len(values)), key=lambda index: len(values[index]))
        raise FixkitError(
            f"Padding the key {dotted(path)} to the shape {list(shape)} would add {size - real:,} "
            f"values; the limit is {MAX_VALUES:,}. Sample {index} is the longest. Truncate or "
            "drop the outliers, or use smaller batches."
        )


def _is_flat(items: Any) -> bool:
    if type(items) is list and items and type(items[0]) is int:
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            return type(sum(items)) is int  # Several times as fast as a look at each type.
    return _FLAT.issuperset(map(type, items))


def _measure(
    value: Any, level: int, index: int, path: Path, seen: dict[int, tuple[int, int, Any]]
) -> tuple[int, int]:
    """Return the depth of ``value`` and its number of values. A list may occur in it many times."""
    named = members(value)
    objects = isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim > 0
    if named is None and not (objects or isinstance(value, list | tuple | range)):
        return 0, 1
    depth, size, _ = seen.get(id(value), (1, -1, None))
    where = f"Sample {index}, key {dotted(path)}," if path else f"Sample {index}"
    if level + depth - 1 > MAX_DEPTH:
        raise FixkitError(
            f"{where} is nested more than {MAX_DEPTH} levels deep, or contains itself. "
            "Flatten it, or drop the key."
        )
    if size < 0:
        items = value if named is None else named.values()
        size = len(items)
        if size <= MAX_VALUES and not _is_flat(items):
            keys = [None] * size if named is None or path else named
            for key, item in zip(keys, items, strict=True):
                below = _measure(item, level + 1, index, path if key is None else (key,), seen)
                depth, size = max(depth, below[0] + 1), size + below[1] - 1
        seen[id(value)] = depth, size, value  # Kept alive, so that its id stays its own.
    if size > MAX_VALUES:
        raise FixkitError(f"{where} holds more than {MAX_VALUES:,} values. Split it, or drop it.")
    return depth, max(size, 1)
