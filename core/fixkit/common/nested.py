"""Walks and copies a sample or a batch: mappings, lists, tuples and dataclasses, at any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def children(value: Any) -> dict[Any, Any] | None:
    """Return the items of a container by key, index or field name. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: Any) -> Iterator[Any]:
    """Yield everything in ``value`` that is not a container."""
    if (items := children(value)) is None:
        yield value
    else:
        for item in items.values():
            yield from leaves(item)


def map_children(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a container like ``value``, with ``change(key, item)`` in place of each item."""
    items = {key: change(key, item) for key, item in (children(value) or {}).items()}
    if isinstance(value, Mapping):
        return items
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(
            list(items.values())
        )  # A named tuple has _make.
    result = copy.copy(value)
    for name, item in items.items():
        object.__setattr__(result, name, item)
    return result


def copy_nested(value: Any) -> Any:
    """Copy the containers, tensors and arrays. Of a view, only what it shows is copied."""
    if children(value) is not None:
        return map_children(value, lambda _, item: copy_nested(item))
    if hasattr(value, "clone") and hasattr(value, "detach"):
        return value.detach().clone()
    return copy.copy(value)


class Unchanged:
    """Tells whether a batch still holds the same objects, with nothing written to its tensors."""

    def __init__(self, batch: Any) -> None:
        self._leaves = [(leaf, _version(leaf)) for leaf in leaves(batch)]

    def __call__(self, batch: Any) -> bool:
        now = list(leaves(batch))
        return len(now) == len(self._leaves) and all(
            leaf is old and _version(leaf) == version
            for leaf, (old, version) in zip(now, self._leaves, strict=True)
        )


def _version(leaf: Any) -> int | None:
    has_version = hasattr(leaf, "is_inference") and not leaf.is_inference()
    return leaf._version if has_version else None
