"""Inspects, copies and converts the nested lists, dicts and arrays that samples are made of."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

NUMBERS: tuple[type[Any], ...] = (int, float, np.number, np.bool_)
ARRAYS: tuple[type[Any], ...] = (torch.Tensor, np.ndarray)
_ATOMS = (*NUMBERS, str, bytes, type(None))

Path = tuple[Any, ...]


def is_number(value: Any) -> bool:
    """Whether ``value`` is a scalar: a Python or numpy number, or an array with no axis."""
    return isinstance(value, NUMBERS) or (is_array(value) and value.ndim == 0)


def is_array(value: Any) -> bool:
    """Whether ``value`` is a tensor, or a numpy array of numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor)


def is_sequence(value: object) -> bool:
    """Whether ``value`` has an axis: a list, a plain tuple, or an array that is not one number."""
    if isinstance(value, ARRAYS):
        return bool(value.ndim)
    return isinstance(value, list | tuple | range) and not hasattr(value, "_fields")


def members(value: Any) -> Mapping[Any, Any] | None:
    """Return the named members of a mapping, named tuple or dataclass. None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_members(value: Any, new: Mapping[Any, Any]) -> Any:
    """Return a record of the type of ``value`` with the members in ``new`` replaced or added."""
    if isinstance(value, MutableMapping):
        result = dict(value) if type(value) is dict else _own_copy(value)
        result.update(new)
        return result
    if isinstance(value, Mapping):
        return {**value, **new}
    if isinstance(value, list | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        return with_items(value, [new.get(key, old) for key, old in zip(keys, value, strict=True)])
    record = copy.copy(value)
    for key, member in new.items():
        object.__setattr__(record, key, member)
    return record


def _own_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """Copy a mapping, and the dict that it may keep its items in."""
    result = copy.copy(mapping)
    for name, held in getattr(result, "__dict__", {}).items():
        if type(held) is dict and held is not result:
            vars(result)[name] = dict(held)
    return result


def with_items(value: Any, items: list[Any]) -> Any:
    """Return ``items`` as the kind of list or tuple that ``value`` is."""
    if hasattr(value, "_fields"):
        return type(value)(*items)
    return tuple(items) if isinstance(value, tuple) else items


def depth(value: Any) -> int:
    """Count the axes of ``value``. An empty list has one."""
    if is_array(value):
        return int(value.ndim)
    if not is_sequence(value):
        return 0
    if len(value) and not is_sequence(value[0]):
        return 1
    return 1 + max(map(depth, value), default=0)


def first_leaf(value: Any) -> Any:
    """Return the first thing in nested lists that is not a list, or ``...`` if there is none."""
    if is_array(value) or not is_sequence(value):
        return value
    return next((leaf for item in value if (leaf := first_leaf(item)) is not ...), ...)


def is_numeric(value: Any) -> bool:
    """Whether a value is a number, or an array or nested list of them."""
    leaf = first_leaf(value)
    return is_number(leaf) or is_array(leaf)


def is_mixed(items: Sequence[Any]) -> bool:
    """Whether the items differ in kind or depth, like the members of ``(ids, label)``."""
    kinds = set()
    for item in items:
        if (leaf := first_leaf(item)) is not ...:
            kinds.add((depth(item), is_number(leaf) or is_array(leaf), members(leaf) is None))
    return len(kinds) > 1 or len({is_sequence(item) for item in items}) > 1


def without_extra_nesting(values: list[Any]) -> list[Any]:
    """Where some samples hold ``[[1, 2]]`` and others ``[1, 2]``, drop the extra brackets."""
    depths = [depth(value) for value in values]
    least = min(
        (d for d, v in zip(depths, values, strict=True) if first_leaf(v) is not ...), default=0
    )
    result = []
    for value, axes in zip(values, depths, strict=True):
        while axes > least > 0 and len(value) == 1:
            value, axes = value[0], axes - 1
        result.append(value)
    return result


def copied(value: Any) -> Any:
    """Copy the containers, tensors and arrays in ``value``."""
    if isinstance(value, list | tuple):
        if _is_flat(value):
            return value.copy() if isinstance(value, list) else value
        return with_items(value, [copied(item) for item in value])
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if (named := members(value)) is not None:
        return with_members(value, {k: copied(v) for k, v in named.items()})
    return value


def _is_flat(items: Sequence[Any]) -> bool:
    """Whether the items are immutable. A long list is judged by its two ends."""
    ends = items if len(items) <= 8 else (items[0], items[-1])
    return all(isinstance(v, _ATOMS) or (isinstance(v, tuple) and _is_flat(v)) for v in ends)


def align_labels(labels: list[Any], masks: list[Any], fill: int) -> list[Any] | None:
    """Where the inputs came padded and the labels did not, align each label with its token.

    Returns None unless every sample has one label for each token that its mask keeps.
    """
    if any(depth(value) != 1 for value in (*labels, *masks)):
        return None
    if all(len(own) == len(mask) for own, mask in zip(labels, masks, strict=True)):
        return None
    result = []
    for own, mask in zip(labels, masks, strict=True):
        numbers, kept = as_tensor(own), as_tensor(mask)
        if numbers is None or kept is None or kept.count_nonzero() != len(numbers):
            return None
        numbers = numbers if numbers.is_floating_point() else numbers.long()
        aligned = numbers.new_full((len(kept),), fill)
        aligned[kept != 0] = numbers
        result.append(like(own, aligned))
    return result


def like(example: Any, array: torch.Tensor) -> Any:
    """Return ``array`` as the kind of container that ``example`` is."""
    if isinstance(example, torch.Tensor):
        return array.to(example.device)
    return array.numpy() if isinstance(example, np.ndarray) else with_items(example, array.tolist())


def to_tensor(value: Any) -> torch.Tensor | None:
    """Return a tensor of nested numbers, or None if they are ragged or not numbers.

    The tensor is a copy, and Python floats become float64.

    Raises:
        OverflowError: If an unsigned integer is too large for torch.
    """
    try:
        array = np.array(value, order="C")  # Several times as fast as torch on lists.
        if array.dtype.kind == "u" and array.itemsize > 1:
            if array.size and int(array.max()) >= 2**63:
                raise OverflowError
            array = array.astype("int64")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError):
        return None


def as_tensor(value: Any, *, wide: bool = True) -> torch.Tensor | None:
    """Return real numbers as a read-only CPU tensor. None if ``value`` is something else.

    ``wide`` casts integers to int64, so that they compare correctly with any id and with -100.
    """
    try:
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else to_tensor(value)
    except (OverflowError, RuntimeError):
        return None
    if tensor is None or tensor.is_complex() or tensor.is_nested or tensor.is_sparse:
        return None
    return tensor.long() if wide and is_integer(tensor) else tensor


def is_integer(tensor: torch.Tensor | None) -> bool:
    """Whether there is a tensor, and it holds integers."""
    if tensor is None:
        return False
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether two tensors have equal shapes and values, whatever their dtypes."""
    return one.shape == other.shape and bool((one == other).all())


def from_first(flags: torch.Tensor) -> torch.Tensor:
    """Return flags, ``[..., S]``, that are true from the first true one on."""
    return flags.cumsum(-1) > 0


def until_last(flags: torch.Tensor) -> torch.Tensor:
    """Return flags, ``[..., S]``, that are true up to the last true one."""
    return from_first(flags.flip(-1)).flip(-1)


def as_matrix(value: Any) -> torch.Tensor | None:
    """Return ``value`` as a tensor, if it has two axes and is not empty."""
    array = as_tensor(value) if is_array(value) and value.ndim == 2 else None
    return array if array is not None and array.numel() else None


def masked_fill(value: Any, where: torch.Tensor, number: int) -> Any:
    """Out-of-place ``masked_fill`` for a tensor, an array or nested lists."""
    if not where.any():
        return value
    if isinstance(value, torch.Tensor):
        value = value if number >= 0 or value.dtype.is_signed else value.long()
        return value.masked_fill(where.to(value.device), number)
    if isinstance(value, np.ndarray):
        result = value.astype("int64" if number < 0 and value.dtype.kind in "bu" else value.dtype)
        result[where.numpy()] = number
        return result
    if isinstance(value, list | tuple) and where.ndim == 1 and not any(map(is_array, value)):
        flags = zip(value, where.tolist(), strict=True)
        return with_items(value, [number if flag else item for item, flag in flags])
    if isinstance(value, list | tuple):
        pairs = zip(value, where, strict=True)
        return with_items(value, [masked_fill(item, at, number) for item, at in pairs])
    return number
