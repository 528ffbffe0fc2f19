"""What an adapter must know of the collate fix: its wrapper, and a batch that is in parts."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fixkit.common.nested import copy_nested, leaves
from fixkit.errors import FixkitError


class SplitBatch:
    """Samples that will not stack, collated in parts, which are run apart and weighed as one batch.

    It is no container, so loaders and trainers pass it on as it is. Code that reads it stops.

    Attributes:
        parts: What the user's collator made of each group of samples.
        indices: For each part, the places of its samples in the batch.
        cause: The error that the collator raised on the whole batch, as ``Type: text``.
        samples: The samples before they were collated, on which the step is tested. Empty if a
            worker could not send them.
    """

    def __init__(
        self, parts: list[Any], indices: list[list[int]], cause: str, samples: Sequence[Any] = ()
    ) -> None:
        self.parts = parts
        self.indices = indices
        self.cause = cause
        self.samples = list(samples)

    @property
    def sizes(self) -> list[int]:
        """The number of samples in each part."""
        return [len(places) for places in self.indices]

    def __getstate__(self) -> dict[str, Any]:
        try:
            # A view of a data set's tensor would take all of its storage along.
            samples = copy_nested(self.samples)
            pickle.dumps([leaf for leaf in leaves(samples) if not hasattr(leaf, "dtype")])
        except Exception:  # A worker that cannot pickle a batch leaves its loader waiting.
            samples = []
        return {**vars(self), "samples": samples}

    def _refuse(self, *_: Any) -> NoReturn:
        raise FixkitError(
            f"The samples of this batch will not stack ({self.cause}). Only the trainer's own loop "
            "can run them apart, and other code reads this loader. Pad them: set `collate.fill`."
        )

    __getitem__ = __iter__ = get = items = keys = values = _refuse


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
