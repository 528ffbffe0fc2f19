"""Keeps samples as they were, for a collator that changes them in place and then raises."""

import contextlib
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any

import numpy as np
import torch

from fixkit.fixes.collate.samples import ARRAYS, copied, members, with_items, with_members

ALL_LEVELS = 2
_MAX_VALUES = 2**14
"""The longest list, and the largest array, that a backup copies."""


class Backup:
    """A copy of a batch's samples. Nested lists and large arrays are shared, and never read.

    Attributes:
        samples: The copies.
        levels: 1 if each sample is copied, and ``ALL_LEVELS`` if its fields are too.
    """

    def __init__(self, samples: Sequence[Any], levels: int) -> None:
        self.levels = levels
        self._originals = list(samples)
        self._outer = [s.copy() if type(s) is dict else _shallow(s, 1) for s in samples]
        self.samples = self._outer if levels == 1 else [_shallow(s, levels) for s in samples]

    def changed_levels(self, samples: Sequence[Any]) -> int:
        """Return the ``levels`` that would undo what a collator has done to ``samples``."""
        if not _equal(self._outer, self.samples, ALL_LEVELS + 1):
            return ALL_LEVELS
        intact = len(samples) == len(self._outer) and _equal(self._originals, self._outer, 2)
        return 0 if intact else 1


def survives_failure(collate_fn: Callable[[Any], Any], samples: list[Any], levels: int) -> bool:
    """Whether ``samples``, from a backup of ``levels``, are as they were before a failed call.

    They are if a second failing call changes nothing in them that such a backup would not undo.
    """
    given = [copied(sample) for sample in samples]
    kept = [_shallow(sample, levels) for sample in given]
    with contextlib.suppress(Exception):  # It is expected to raise again.
        collate_fn(given)
    return _equal(kept, samples, -1)


def _shallow(value: Any, levels: int) -> Any:
    """Copy ``levels`` of plain containers. Reading any other might run the user's code."""
    if levels == 0:
        return value
    if type(value) is torch.Tensor:
        return value.clone() if _is_small(value) else value
    if type(value) is np.ndarray:
        return value.copy() if _is_small(value) else value
    plain = isinstance(value, dict | UserDict) or not isinstance(value, Mapping)
    if plain and (named := members(value)) is not None:
        return with_members(value, {k: _shallow(v, levels - 1) for k, v in named.items()})
    if type(value) not in (list, tuple) or len(value) > _MAX_VALUES:
        return value
    if levels == 1 or len(value) > 8:
        return value[:]
    return with_items(value, [_shallow(item, levels - 1) for item in value])


def _is_small(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.size <= _MAX_VALUES and array.dtype.kind != "O"
    plain = array.is_cpu and array.layout is torch.strided and not array.is_nested
    return plain and array.numel() <= _MAX_VALUES


def _equal(one: Any, other: Any, levels: int) -> bool:
    """Compare down to ``levels``, and by identity below. A negative number sets no limit."""
    if one is other:
        return True
    if isinstance(one, ARRAYS) or isinstance(other, ARRAYS):
        if type(one) is not type(other) or one.shape != other.shape or one.dtype != other.dtype:
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if levels == 0:
        return False
    ours, theirs = members(one), members(other)
    if ours is not None and theirs is not None:
        return ours.keys() == theirs.keys() and all(
            _equal(value, theirs[key], levels - 1) for key, value in ours.items()
        )
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        if len(one) != len(other):
            return False
        return all(map(is_, one, other)) or all(
            _equal(a, b, levels - 1) for a, b in zip(one, other, strict=True)
        )
    return isinstance(one, int | float | str) and type(one) is type(other) and one == other
