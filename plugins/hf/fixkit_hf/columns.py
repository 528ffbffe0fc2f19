"""Keeps the columns that labels are made from, which ``remove_unused_columns`` would drop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fixkit import Collator


def needed_columns(collator: object, dataset: object, kept: list[str]) -> list[str]:
    """Return the columns that fixkit must see, beyond those that the trainer keeps."""
    if isinstance(collator, Collator):
        names = [*Collator.mask_columns, *Collator.text_columns]
    else:  # From other kinds of data set, columns are dropped only after the guard has seen them.
        present = getattr(dataset, "column_names", None) or ()
        names = [name for name in Collator.mask_columns if name in present]
    return [name for name in names if name not in kept]


class DropColumns:
    """Hides those columns from the user's collator and from the model, as the trainer would."""

    def __init__(self, data_collator: Callable[[Any], Any], columns: list[str]) -> None:
        self.data_collator = data_collator
        self._columns = columns

    def __call__(self, samples: list[Any]) -> Any:
        if not isinstance(self.data_collator, Collator):
            return self.data_collator([_without(sample, self._columns) for sample in samples])
        text = [name for name in self._columns if name in Collator.text_columns]
        tokenized = isinstance(samples[0], Mapping) and "input_ids" in samples[0]
        batch = self.data_collator(
            [_without(sample, text) for sample in samples] if tokenized else samples
        )
        return _without(batch, self._columns)


def _without(fields: Any, columns: list[str]) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if name not in columns}


Unseen = DropColumns  # Its name in a loader that fixkit 0.1 pickled.
