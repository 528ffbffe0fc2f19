"""Finds training data that has no label tokens."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from fixkit.common.datasets import is_stored
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, LOSS_MASKS
from fixkit.fixes.collate.model_info import nested_collators
from fixkit.fixes.collate.samples import as_tensor
from fixkit.report.finding import Finding

SETTING = "collate.require_targets"

_TOPIC = "no label tokens"
_PATIENCE = 1024
"""The samples in a row without a label token that get a warning."""
_ADVICE = (
    "Check that truncation keeps the answers, and that the loss mask or the chat template marks "
    "them."
)
_LIBRARIES = ("transformers.", "trl.", "torch.", "fixkit.", "fixkit_hf.")


class LabelTokenCheck:
    """Checks the batches of a training loader until one has a label token.

    Args:
        data: The loader's data set. It is read only if it is stored as it is, in a list or a table.
        collate_fn: The loader's collator, which is never called.
        can_stop: Whether the labels of this data are all that the run could learn from.
    """

    done = True  # For one that an earlier release pickled.

    def __init__(self, data: Any, collate_fn: object, *, can_stop: bool) -> None:
        self.done = False
        self._seen = 0
        self._size = None
        if not isinstance(data, IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                self._size = len(data)
        empty = _leading_empty_samples(data) if is_stored(data) else 0
        self._certain = can_stop and 0 < empty == self._size and _only_pads(collate_fn)
        self._patience = min(self._size or _PATIENCE, _PATIENCE)
        if empty and self._size:  # Some samples have no labels. Those of the others will come.
            self._patience = self._patience if empty == self._size else self._size

    def __call__(self, batch: Any, size: int) -> Finding | None:
        """Count a batch of ``size`` samples. Return what there is to report, or to stop for."""
        warned = self._seen >= self._patience
        if not _lacks_label_tokens(batch):
            self.done = True
            seen = f"The first label token came after {self._seen:,} samples."
            return Finding("collate", "not_needed", seen, "", SETTING, _TOPIC) if warned else None
        if self._certain:
            seen = f"The training data has no label tokens in any of its {self._size:,} samples."
            return Finding("collate", "stopped", f"{seen} {_ADVICE}", "", SETTING, _TOPIC)
        self._seen += size
        if warned or self._seen < self._patience:
            return None
        seen = f"The first {self._patience:,} training samples have no label tokens."
        return Finding("collate", "warning", seen, _ADVICE, SETTING, _TOPIC)


def _only_pads(collate_fn: object) -> bool:
    """Whether the collator is a library's, which makes no labels at random or on a schedule."""
    return all(
        str(getattr(layer, "__module__", "")).startswith(_LIBRARIES) and not hasattr(layer, "mlm")
        for layer in nested_collators(collate_fn)
    )


def _leading_empty_samples(data: Any) -> int:
    """Count the samples before the first that has, or may get, a label token."""
    return next((at for at in range(len(data)) if not _is_empty(data[at])), len(data))


def _is_empty(sample: Any) -> bool:
    if not isinstance(sample, Mapping):
        return False
    if LABELS in sample:
        return _lacks_label_tokens({key: as_tensor(sample.get(key)) for key in (IDS, LABELS)})
    masks = [as_tensor(sample[key]) for key in LOSS_MASKS if key in sample]
    return bool(masks) and all(mask is not None and not mask.any() for mask in masks)


def _lacks_label_tokens(batch: Any) -> bool:
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.is_nested:
        return False
    trained, ids = labels != IGNORE, batch.get(IDS)
    if isinstance(ids, torch.Tensor) and ids.shape == labels.shape and ids.ndim:
        # Nothing predicts the first token, but a tag may equal it by chance.
        trained[..., :1] &= (labels[..., :1] != ids[..., :1]) | (labels.shape[-1] == 1)
    return not trained.any()
