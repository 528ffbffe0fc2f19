"""Lets fixkit see the text and mask columns that ``remove_unused_columns`` would drop.

The user's collator and the model never get them. ``fixkit.Collator`` gets those without which it
could make no ids or no labels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

from fixkit import Collator, Finding, Policy

_OWN = ("data_collator", "_columns", "_notify")
_KEPT = Finding(
    "collate",
    "fixed",
    "The trainer drops the columns that fixkit.Collator makes its ids or labels from.",
    "They are kept until the collator has read them.",
    "collate",
    effect="rescued",
)


def masks_named_by(trainer_class: type) -> tuple[str, ...]:
    """Return the loss masks that a trainer's own code names. It decides what they are for."""
    functions = (value for kind in trainer_class.__mro__ for value in vars(kind).values())
    codes = (getattr(getattr(f, "__wrapped__", f), "__code__", None) for f in functions)
    named = {text for code in codes if isinstance(code, CodeType) for text in _strings(code)}
    return tuple(name for name in Collator.mask_columns if name in named)


def _strings(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _strings(constant)
        elif isinstance(constant, str):
            yield constant


def needed_columns(trainer: Any, dataset: Any, kept: list[str], policy: Policy) -> list[str]:
    """Return the columns that fixkit must see, beyond those that the trainer keeps."""
    if policy.observes:
        return []
    if isinstance(trainer.data_collator, Collator):
        names = [*Collator.mask_columns, *Collator.text_columns]
    elif _has_transform(dataset):  # It would get the columns too.
        names = []
    else:  # From other kinds of data set, columns are dropped only after the guard has seen them.
        present = getattr(dataset, "column_names", None) or ()
        decided = () if "collate.apply_masks" in policy.forced else masks_named_by(type(trainer))
        names = [n for n in Collator.mask_columns if n in present and n not in decided]
    return [name for name in names if name not in kept]


def _has_transform(dataset: Any) -> bool:
    form = getattr(dataset, "format", None)
    return isinstance(form, dict) and form.get("type") == "custom"


class DropColumns:
    """Hides those columns from the user's collator and from the model, as the trainer would."""

    _notify: Callable[[Finding], None] | None = None

    def __init__(
        self,
        data_collator: Callable[[Any], Any],
        columns: list[str],
        notify: Callable[[Finding], None] | None = None,
    ) -> None:
        self.data_collator = data_collator
        self._columns = columns
        self._notify = notify

    def __getattr__(self, name: str) -> Any:
        if name in _OWN or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.data_collator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A callback may set an attribute of the loader's collator, as for a curriculum.
        if name in _OWN:
            super().__setattr__(name, value)
        else:
            setattr(self.data_collator, name, value)

    def __call__(self, samples: list[Any]) -> Any:
        needed = self._needed(samples[0]) if isinstance(self.data_collator, Collator) else []
        if needed and self._notify is not None:
            notify, self._notify = self._notify, None
            notify(_KEPT)
        hidden = [name for name in self._columns if name not in needed]
        batch = self.data_collator([_without(sample, hidden) for sample in samples])
        return _without(batch, needed) if needed else batch

    def _needed(self, sample: Any) -> list[str]:
        if not isinstance(sample, Mapping) or not any(name in sample for name in self._columns):
            return []
        if "input_ids" not in sample:
            return self._columns
        masks = [name for name in Collator.mask_columns if name in self._columns]
        return masks if "labels" not in sample and any(name in sample for name in masks) else []


def _without(fields: Any, columns: list[str]) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if name not in columns}


Unseen = DropColumns  # Its name in a loader that fixkit 0.1 pickled.
