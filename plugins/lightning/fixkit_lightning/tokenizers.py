"""The places in a ``Trainer`` where a tokenizer may be."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from fixkit.adapting import tokenizer_of
from fixkit_lightning import seams

_WIDTH = 16  # A longer list is more likely to be of batches than of loaders.


def of_trainer(trainer: Any) -> Any:
    """Return the tokenizer of the module, the data module, or the loaders passed to the trainer."""
    loaders = _loaders(seams.given_loaders(trainer))
    return tokenizer_of(trainer.lightning_module, trainer.datamodule, *loaders)


def _loaders(given: object) -> Iterator[object]:
    if isinstance(given, DataLoader):
        yield given
    elif isinstance(given, Mapping | list | tuple):
        parts: Iterable[object] = given.values() if isinstance(given, Mapping) else given
        for part in itertools.islice(parts, _WIDTH):
            yield from _loaders(part)
    elif type(given).__name__ == "CombinedLoader":
        yield from _loaders(getattr(given, "flattened", None))
