"""Lets an adapter find the user's collator under a fix's wrapper."""

from collections.abc import Callable
from typing import Any


class CollatorWrapper:
    """Base of what a fix puts around a loader's ``collate_fn``."""

    collate_fn: Callable[[Any], Any]


def without_guard(collate_fn: Any) -> Any:
    """Return the user's own collator, from under whatever the collate fix has put around it."""
    while isinstance(collate_fn, CollatorWrapper):
        collate_fn = collate_fn.collate_fn
    return collate_fn
