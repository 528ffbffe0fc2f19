"""Stops a run whose training data has no label tokens."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fixkit.common.rng import preserve_rng_state
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS

_MAX_SAMPLES = 1024
"""The samples that are looked at before a data set is assumed to have no label tokens."""


class LabelTokenCheck:
    """Checks the batches of a training loader until one has a label token.

    One batch without any is harmless. If the first has none, the data set itself is searched, or,
    where it cannot be indexed, the batches that follow are counted.
    """

    def __init__(self, data: Any) -> None:
        self._done = data is None
        indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        self._data = data if indexed and not isinstance(data, IterableDataset) else None
        self._seen = 0

    def __call__(self, batch: Any, size: int, collate: Callable[[list[Any]], Any]) -> None:
        if self._done or not _lacks_label_tokens(batch):
            self._done, self._data = True, None
            return
        self._seen += size
        if self._data is not None:
            data, self._data = self._data, None
            count = min(len(data), _MAX_SAMPLES)
            places = [place * len(data) // count for place in range(count)]
            chunks = (places[start : start + size] for start in range(0, count, size))
            try:
                with preserve_rng_state():
                    empty = all(
                        _lacks_label_tokens(collate([data[at] for at in c])) for c in chunks
                    )
            except Exception:  # The data set takes other keys, or has a bad sample.
                return
            self._done = not empty
            if empty:
                self._data = data
                raise _no_labels_error(
                    f"the {count:,} samples that were looked at, of {len(data):,},"
                )
        elif self._seen >= _MAX_SAMPLES:
            raise _no_labels_error(f"the first {self._seen:,} samples")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_data": None}


def _no_labels_error(samples: str) -> FixkitError:
    return FixkitError(
        f"The training data has no label tokens: in {samples} every label is -100. Check that "
        "truncation keeps the answers, and that the loss mask or the chat template marks them."
    )


def _lacks_label_tokens(batch: Any) -> bool:
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
        return False
    trained, ids = labels != IGNORE, batch.get(IDS)
    if isinstance(ids, torch.Tensor) and ids.shape == labels.shape and ids.ndim == 2:
        trained[:, :1] &= labels[:, :1] != ids[:, :1]  # Nothing predicts the first token.
    return not trained.any()
