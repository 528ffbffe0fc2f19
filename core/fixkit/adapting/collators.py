"""Looks under the collate fix's guard."""

from typing import Any


def without_guard(collate_fn: Any) -> Any:
    """Return the user's own collator, from under whatever the collate fix has put around it."""
    from fixkit.collate.guard import Guard

    while isinstance(collate_fn, Guard):
        collate_fn = collate_fn.collate_fn
    return collate_fn
