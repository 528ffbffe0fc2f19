"""Finds the tokenizer of a run, and notices an upcast that came after a checkpoint was loaded."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

_NAMES = ("tokenizer", "_tokenizer", "tok", "processor", "processing_class")
_HOLDERS = ("hparams", "collate_fn", "collator", "data_collator", "__self__", "dataset")
_DEPTH = 4


def tokenizer_of(*holders: object) -> Any:
    """Return the first tokenizer of a holder, or of its hparams, collator or data set."""
    found = [each for holder in holders for each in _candidates(holder, _DEPTH)]
    usable = (each for each in found if hasattr(getattr(each, "tokenizer", each), "get_vocab"))
    # Any other kind is returned too, so that the tokenizer fix can report that it was not checked.
    return next(usable, next((each for each in found if hasattr(each, "encode")), None))


def _candidates(holder: object, depth: int) -> Iterator[Any]:
    if holder is None or not depth:
        return
    for name in _NAMES:
        if not isinstance(value := _read(holder, name), str | os.PathLike | None):
            yield value
    for name in _HOLDERS:
        yield from _candidates(_read(holder, name), depth - 1)


def _read(holder: object, name: str) -> Any:
    if isinstance(holder, functools.partial):
        return holder.keywords.get(name)
    try:
        return getattr(holder, name, None)
    except Exception:  # A property of the user's that is not ready.
        return None


@contextlib.contextmanager
def rereading_if_cast(model: nn.Module, reread: Callable[[], object] | None) -> Iterator[None]:
    """Call ``reread`` if the block changes a dtype: the old dtype has rounded the checkpoint."""
    before = [parameter.dtype for parameter in model.parameters()]
    yield
    if reread is not None and before != [parameter.dtype for parameter in model.parameters()]:
        reread()
