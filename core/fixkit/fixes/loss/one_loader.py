"""Proves that a script's backward passes are the microbatches of one batch.

A loop over tasks, or over the samples of a batch, also divides each mean loss by their number, and
means them to count the same. Gradient accumulation differs in that each pass takes the next batch
of one ``DataLoader``.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter


class OneLoaderProof:
    """Judges the first update that has two passes. The verdict holds for the rest of the run."""

    def __init__(self) -> None:
        self._iterators: weakref.WeakSet[Any] | None = None
        self._before: list[tuple[weakref.ref[Any], int]] = []
        self._verdict: bool | None = None

    def may_hold(self, index: int, passes: int) -> bool:
        """Take in pass number ``index`` of ``passes``. False once the proof has failed."""
        if self._verdict is None and passes > 1:
            if self._iterators is None:
                self._iterators = weakref.WeakSet(_iterators())
            if index:
                self._verdict = self._is_one_loader(passes)
            else:
                read = (one for one in self._iterators if one._num_yielded)
                self._before = [(weakref.ref(one), one._num_yielded) for one in read]
                self._verdict = None if self._before else False
        return self._verdict is not False

    def _is_one_loader(self, passes: int) -> bool:
        """Whether just one has been read since the first pass, or gave all batches before it."""
        counts = [
            (old, one._num_yielded) for ref, old in self._before if (one := ref()) is not None
        ]
        advanced = sum(new > old for old, new in counts)
        return (advanced or sum(old == passes for old, _ in counts)) == 1


def _iterators() -> list[Any]:
    """Return the iterators of all loaders. A loader keeps no reference to them."""
    kinds = tuple(_subclasses(_BaseDataLoaderIter))
    found = (one for one in gc.get_referrers(*kinds) if type(one) in kinds)
    return [one for one in found if hasattr(one, "_num_yielded")]


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
