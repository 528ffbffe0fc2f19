"""What an adapter must know of the collate fix: its wrapper, and a batch that is in parts."""

from collections.abc import Callable
from typing import Any


class SplitBatch:
    """Samples that will not stack, collated in parts, which are run apart and weighed as one batch.

    Attributes:
        parts: What the user's collator made of each group of samples.
        indices: For each part, the places of its samples in the batch.
        cause: The error that the collator raised on the whole batch, as ``Type: text``.
    """

    def __init__(self, parts: list[Any], indices: list[list[int]], cause: str) -> None:
        self.parts = parts
        self.indices = indices
        self.cause = cause


class CollatorWrapper:
    """Base of what a fix puts around a loader's ``collate_fn``."""

    collate_fn: Callable[[Any], Any]

    @property
    def __wrapped__(self) -> Any:
        return self.collate_fn


def without_guard(collate_fn: Any) -> Any:
    """Return the user's own collator, from under whatever the collate fix has put around it."""
    while isinstance(collate_fn, CollatorWrapper):
        collate_fn = collate_fn.__wrapped__
    return collate_fn
