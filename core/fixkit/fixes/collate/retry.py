"""Hands a collator even samples where it could not stack the ones that it was given."""

import contextlib
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate import names
from fixkit.fixes.collate.arrays import (
    as_tensor,
    numpy,
    same,
)
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, Role, dotted, role
from fixkit.fixes.collate.padder import Field
from fixkit.fixes.collate.plan import Plan
from fixkit.fixes.collate.tracing import hide_padding, marker_for
from fixkit.fixes.collate.values import Path, copied, is_array, members
from fixkit.report.finding import Finding, Notify

_PAD = "collate.pad_ragged"
_REPEAT = "collate.repeat_entries"

# What torch, numpy and tokenizers say when they are asked to stack uneven rows.
_UNEVEN = re.compile(
    r"(equal|same) (size|length|shape)|expected sequence of length|inhomogeneous|ragged"
    r"|sizes of tensors must match|must match (exactly|the size|the existing size)"
    r"|same number of dimensions|storage that is not resizable|array element with a sequence",
    re.IGNORECASE,
)


def is_about_shapes(error: BaseException, plan: Callable[[], Plan]) -> bool:
    """Whether a collator's error says that the samples are uneven."""
    if isinstance(error, FixkitError):
        return False
    if _UNEVEN.search(str(error)):
        return True
    # Mixed depths of nesting fail in many ways, all of them complaints about a type.
    typed = isinstance(error, TypeError | AttributeError) or "not a sequence" in str(error)
    return typed and any(field.reshaped for group in plan().groups.values() for field in group)


class Retry:
    """Pads the fields that a collator cannot stack, and no others."""

    def __init__(
        self, collate_fn: Callable[[Any], Any], facts: Facts, notify: Notify, repeat_entries: bool
    ) -> None:
        self._collate_fn = collate_fn
        self._facts = facts
        self._notify = notify
        self._repeat_entries = repeat_entries
        self._needed: set[Path] = set()

    def __call__(self, plan: Plan, samples: list[Any]) -> Any:
        """Return the batch, or None if padding does not help."""
        groups = dict(plan.groups)
        if not groups or self._attempt(plan, _fields(groups)) is None:
            if plan.problem is not None:
                raise plan.problem
            return None
        for path in [path for path in groups if path not in self._needed]:
            rest = {other: group for other, group in groups.items() if other != path}
            if rest and self._attempt(plan, _fields(rest)) is not None:
                groups = rest  # The collator deals with this field itself, or drops it.
            else:
                self._needed.add(path)
        return self.collate(plan, _fields(groups), samples)

    def collate(self, plan: Plan, fields: list[Field], samples: list[Any]) -> Any:
        """Return the batch with ``fields`` padded, or None if the settings forbid that."""
        if not self._repeat_entries and (lists := [f for f in fields if f.entries]):
            seen = f"Samples hold different numbers of entries in {dotted(lists[0].path)}."
            self._say("warning", seen, "Filling such lists is turned off.", _REPEAT)
            return None
        with same_randomness():
            try:
                marked = self._collate_fn(plan.samples(fields, marker_for(self._facts)))
            except Exception as error:
                raise FixkitError(
                    "The collator cannot stack this batch, and fixkit could not follow padding "
                    f"through it ({type(error).__name__}: {error}). Pad in the collator."
                ) from error
        # Labels that the samples bring may be a second text, and as wide as the ids by chance.
        derived = not self._facts.encoder_decoder and not any(
            role(key) is Role.LABELS for key in members(samples[0]) or ()
        )
        batch = hide_padding(self._collate_fn(plan.samples(fields)), marked, self._facts, derived)
        if (width := _outgrown(batch, plan)) and plan.tokens[0] in fields and not plan.widened:
            plan.widen(width)
            return self.collate(plan, fields, samples)
        self._compare_labels(batch, plan, samples)
        for field in fields:
            self._report(field, batch)
        return batch

    def _attempt(self, plan: Plan, fields: list[Field]) -> Any:
        """Try the collator out. An error that is not about shapes is the user's to see."""
        with same_randomness():
            try:
                return self._collate_fn(plan.samples(fields))
            except Exception as error:
                if is_about_shapes(error, lambda: plan):
                    return None
                raise

    def _report(self, field: Field, batch: Any) -> None:
        name = dotted(field.path)
        self._say(
            "fixed",
            "The collator could not stack samples of different shapes.",
            "They are padded and handed to it again.",
        )
        if field.entries:
            self._say(
                "warning",
                f"Samples hold different numbers of entries in {name}.",
                "A short list is filled at the front, so [-1] stays its last entry. No mask "
                "marks the filling: code that reads other entries sees the first one repeated.",
                _REPEAT,
            )
        if field.uneven and self._may_be_read(field, members(batch) or {}):
            self._say(
                "warning",
                f"The field {name} is padded, and reaches code that may ignore its mask.",
                "Make sure that the model and the loss skip the padding.",
            )
        if field.uneven and field.key == IDS and self._facts.left:
            self._say(
                "warning",
                f"The tokenizer pads on the left, but {name} is padded on the right.",
                "That is exact for training. To generate, use fixkit.Collator with model=.",
            )

    def _may_be_read(self, field: Field, batch: Mapping[Any, Any]) -> bool:
        """Whether anything but a model that takes the mask might read the field's padding."""
        kind = role(field.key)
        if kind is Role.MASK:
            return False
        if kind is Role.LABELS:
            whole = as_tensor(batch.get(field.key, batch.get(LABELS)))
            floats = whole is not None and whole.is_floating_point()
            return floats or field.key not in (LABELS, "label", "label_ids")
        key = IDS if field.token_axis is not None and kind is Role.INDICES else field.key
        mask = names.mask_key(key)
        if mask not in batch or not self._facts.accepts(mask) or not is_array(batch.get(key)):
            return True
        # Without labels, the loss is the user's own, and may take its targets from the ids.
        return key == IDS and self._facts.causal and LABELS not in batch

    def _compare_labels(self, batch: Any, plan: Plan, samples: list[Any]) -> None:
        """Check that the shortest sample is trained on the labels that it gets alone."""
        ids = next((field for field in plan.tokens if field.key == IDS), None)
        named = members(batch) or {}
        labels = named.get(LABELS)
        if ids is None or self._facts.masked_lm or not isinstance(labels, torch.Tensor):
            return
        if labels.ndim != 2 or len(labels) != len(samples):
            return
        row = min(range(len(samples)), key=lambda row: len(ids.values[row]))
        sample = samples[row]
        own, stacked = as_tensor(ids.values[row]), as_tensor(named.get(IDS))
        if own is not None and stacked is not None and stacked.shape == labels.shape:
            # Otherwise the collator may have sorted the rows, and any of them can be this one.
            in_place = same(stacked[row, : len(own)], own)
            labels = labels[row : row + 1] if in_place else labels

        def alone() -> list[Any] | None:
            try:
                return _trained(self._collate_fn([copied(sample)])[LABELS])
            except Exception:  # A collator may need several samples, and then cannot be checked.
                return None

        with same_randomness():
            expected = alone()
            if expected is None or any(_trained(found) == expected for found in labels):
                return
            drawn = any(alone() != expected for _ in range(32))
        if not drawn:
            raise FixkitError(
                "The collator cannot stack this batch, and gives a padded sample other 'labels' "
                "than it gives that sample alone. Pad in the collator."
            )
        self._say(
            "warning",
            "The collator draws 'labels' at random, so padding may change its choice.",
            "Make sure that it draws among the real tokens only.",
        )

    def _say(self, status: Any, seen: str, done: str, setting: str = _PAD) -> None:
        self._notify(Finding("collate", status, seen, done, setting))


def _fields(groups: Mapping[Path, list[Field]]) -> list[Field]:
    return [field for group in groups.values() for field in group]


def _trained(labels: torch.Tensor) -> list[Any]:
    return labels[labels != IGNORE].tolist()


def _outgrown(batch: Any, plan: Plan) -> int:
    """Return the width of the ids, if the collator padded them beyond the other token fields."""
    named = members(batch) or {}
    ids: Any = named.get(IDS)
    if not is_array(ids) or ids.ndim != 2:
        return 0
    width = int(ids.shape[1])
    others: list[Any] = [named.get(field.key) for field in plan.tokens] + [named.get(LABELS)]
    behind = any(is_array(other) and other.shape[1:2] == (plan.width,) for other in others)
    return width if behind and width > plan.width else 0


def labels_fall_short(batch: Any, facts: Facts) -> bool:
    """Whether a batch has one label for each real token, but inputs that are padded wider."""
    if not isinstance(batch, Mapping) or facts.encoder_decoder:
        return False
    labels, mask = batch.get(LABELS), batch.get(MASK)
    if not (isinstance(labels, torch.Tensor) and isinstance(mask, torch.Tensor)):
        return False
    if labels.ndim != 2 or mask.ndim != 2 or not 1 < labels.shape[1] < mask.shape[1]:
        return False
    return not labels.is_floating_point() and bool((mask.sum(1) == labels.shape[1]).all())


@contextlib.contextmanager
def same_randomness() -> Iterator[None]:
    """Leave the global random states as they were, so that the next call draws the same."""
    states = random.getstate(), numpy and numpy.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        if numpy is not None:
            numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
