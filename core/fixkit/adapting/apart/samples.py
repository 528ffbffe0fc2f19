"""Makes a second sample that stacks with a given one, so that a step can be tested on both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.common.nested import children, leaves, map_children


def smallest_first(samples: Sequence[Any]) -> list[Any]:
    """Sort the samples by their number of values."""
    return sorted(samples, key=lambda sample: sum(map(_size, leaves(sample))))


def partners(sample: Any, others: Sequence[Any]) -> list[Any]:
    """Return samples with the shapes of ``sample`` and the values of another, the boldest first.

    An integer can be a class, which a ranking loss needs to differ, or a position, which must fit
    the shapes. So the second keeps those of ``sample``.
    """
    if not others:
        return []
    other = max(others, key=lambda other: len(_scalars(other) - _scalars(sample)))
    return [_reshaped(other, sample, integers) for integers in (True, False)]


def _reshaped(other: Any, like: Any, integers: bool) -> Any:
    if (values := _numbers(like)) is not None and (new := _numbers(other)) is not None:
        is_kept_integer = not (integers or values.dim() or values.is_floating_point())
        if new.dim() != values.dim() or not new.numel() or is_kept_integer:
            return like
        return _as_type_of(like, _filled(values, new))
    own, theirs = children(like), children(other)
    if not (own and theirs):
        return like
    if isinstance(like, list | tuple) and len(own) != len(theirs):
        shift = len(theirs) - len(own)
        theirs = {index: theirs.get((index + shift) % len(theirs)) for index in own}
    return map_children(like, lambda key, item: _reshaped(theirs.get(key), item, integers))


def _filled(values: Tensor, new: Tensor) -> Tensor:
    """Cut or repeat ``new`` from its end. Masks and ignored labels stay as ``values`` has them."""
    new = new.to(values.device)
    for dim, (length, has) in enumerate(zip(values.shape, new.shape, strict=True)):
        new = new.index_select(dim, torch.arange(has - length, has, device=new.device) % has)
    if not values.dim():
        return new.to(values.dtype)
    if all(bool(((each == 0) | (each == 1)).all()) for each in (values, new)):
        return values
    if values.is_floating_point():
        return new.to(values.dtype)
    return torch.where((values < 0) | (new < 0), values, new).to(values.dtype)


def _numbers(value: Any) -> Tensor | None:
    """Return a number, an array or a list of numbers as a tensor."""
    if isinstance(value, list):
        kinds = set(map(type, leaves(value)))
        if kinds not in ({int}, {float}, {bool}):
            return None
    elif not (isinstance(value, int | float) or hasattr(value, "dtype")):
        return None
    try:
        return torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):  # Ragged, or not of numbers.
        return None


def _as_type_of(like: Any, values: Tensor) -> Any:
    if isinstance(like, Tensor):
        return values
    return values.numpy()[()] if hasattr(like, "dtype") else values.tolist()


def _scalars(value: Any, path: tuple[Any, ...] = ()) -> set[tuple[Any, ...]]:
    if (numbers := _numbers(value)) is not None:
        return {(*path, numbers.item())} if numbers.numel() == 1 else set()
    items = (children(value) or {}).items()
    return {found for key, item in items for found in _scalars(item, (*path, key))}


def _size(leaf: Any) -> int:
    if isinstance(leaf, str):
        return len(leaf)
    return torch.Size(getattr(leaf, "shape", ())).numel()
