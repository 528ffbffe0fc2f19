"""Pads the samples that a user's collator could not stack, and calls it again."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fixkit.common.rng import preserve_rng_state
from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import (
    IDS,
    IGNORE,
    LABELS,
    MASK,
    Role,
    dotted,
    field_role,
    mask_key_for,
)
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.padding_trace import hide_padding, marker_for
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.retry_padding import Field, PaddingPlan
from fixkit.fixes.collate.samples import Path, as_tensor, copied, is_array, members, same
from fixkit.report.finding import Finding, Notify, Status

_PAD = "collate.pad_ragged"
_REPEAT = "collate.repeat_entries"

# What torch, numpy and tokenizers say when they are asked to stack ragged samples.
_UNEVEN = re.compile(
    r"(equal|same) (size|length|shape)|expected sequence of length|inhomogeneous|ragged"
    r"|sizes of tensors must match|must match (exactly|the size|the existing size)"
    r"|same number of dimensions|storage that is not resizable|array element with a sequence",
    re.IGNORECASE,
)


def is_shape_error(error: BaseException, plan: Callable[[], PaddingPlan]) -> bool:
    """Whether a collator's error says that the samples are ragged."""
    if isinstance(error, FixkitError):
        return False
    if _UNEVEN.search(str(error)):
        return True
    # Samples with different depths of nesting fail with many kinds of type error.
    typed = isinstance(error, TypeError | AttributeError) or "not a sequence" in str(error)
    return typed and any(field.reshaped for group in plan().groups.values() for field in group)


class Retry(RenamedAttributes):
    """Pads the fields that a collator cannot stack, and no others."""

    def __init__(
        self,
        collate_fn: Callable[[Any], Any],
        info: ModelInfo,
        notify: Notify,
        repeat_entries: bool,
    ) -> None:
        self._collate_fn = collate_fn
        self._info = info
        self._notify = notify
        self._repeat_entries = repeat_entries
        self._needed: set[Path] = set()

    def __call__(self, plan: PaddingPlan, samples: list[Any]) -> Any:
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

    def collate(self, plan: PaddingPlan, fields: list[Field], samples: list[Any]) -> Any:
        """Return the batch with ``fields`` padded, or None if the settings forbid that."""
        if not self._repeat_entries and (lists := [f for f in fields if f.entries]):
            seen = f"Samples hold different numbers of entries in {dotted(lists[0].path)}."
            self._add_finding("warning", seen, "Padding such lists is turned off.", _REPEAT)
            return None
        with preserve_rng_state():
            try:
                marked = self._collate_fn(plan.samples(fields, marker_for(self._info)))
            except Exception as error:
                raise FixkitError(
                    "The collator cannot stack this batch, and fixkit could not trace padding "
                    f"through it ({type(error).__name__}: {error}). Pad in the collator."
                ) from error
        # The samples' own labels may be a second sequence that is as long as the ids by chance.
        derived = not self._info.encoder_decoder and not any(
            field_role(key) is Role.LABELS for key in members(samples[0]) or ()
        )
        batch = hide_padding(self._collate_fn(plan.samples(fields)), marked, self._info, derived)
        if (width := _wider_ids(batch, plan)) and plan.tokens[0] in fields and not plan.widened:
            plan.widen(width)
            return self.collate(plan, fields, samples)
        self._compare_labels(batch, plan, samples)
        for field in fields:
            self._report(field, batch)
        return batch

    def _attempt(self, plan: PaddingPlan, fields: list[Field]) -> Any:
        """Call the collator. Return None on a shape error, and let any other error propagate."""
        with preserve_rng_state():
            try:
                return self._collate_fn(plan.samples(fields))
            except Exception as error:
                if is_shape_error(error, lambda: plan):
                    return None
                raise

    def _report(self, field: Field, batch: Any) -> None:
        name = dotted(field.path)
        self._add_finding(
            "fixed",
            "The collator could not stack samples of different shapes.",
            "They are padded and handed to it again.",
        )
        if field.entries:
            self._add_finding(
                "warning",
                f"Samples hold different numbers of entries in {name}.",
                "A short list is padded at the front, so [-1] stays its last entry. No mask "
                "marks that padding: code that reads other entries sees the first one repeated.",
                _REPEAT,
                f"repeated entries in {name}",
            )
        if field.uneven and self._may_be_read(field, members(batch) or {}):
            self._add_finding(
                "warning",
                f"The field {name} is padded, and reaches code that may ignore its mask.",
                "Make sure that the model and the loss skip the padding.",
                topic=f"unmasked padding in {name}",
            )
        if field.uneven and field.key == IDS and self._info.pads_left:
            self._add_finding(
                "warning",
                f"The tokenizer pads on the left, but {name} is padded on the right.",
                "That is exact for training. To generate, use fixkit.Collator with model=.",
                topic=f"right padding of {name}",
            )

    def _may_be_read(self, field: Field, batch: Mapping[Any, Any]) -> bool:
        """Whether anything but a model that takes the mask might read the field's padding."""
        kind = field_role(field.key)
        if kind is Role.MASK:
            return False
        if kind is Role.LABELS:
            whole = as_tensor(batch.get(field.key, batch.get(LABELS)))
            floats = whole is not None and whole.is_floating_point()
            return floats or field.key not in (LABELS, "label", "label_ids")
        key = IDS if field.token_axis is not None and kind is Role.INDICES else field.key
        mask = mask_key_for(key)
        if mask not in batch or not self._info.accepts(mask) or not is_array(batch.get(key)):
            return True
        # Without labels, the loss is the user's own, and may take its labels from the ids.
        return key == IDS and self._info.causal and LABELS not in batch

    def _compare_labels(self, batch: Any, plan: PaddingPlan, samples: list[Any]) -> None:
        """Check that the shortest sample is trained on the labels that it gets alone."""
        ids = next((field for field in plan.tokens if field.key == IDS), None)
        named = members(batch) or {}
        labels = named.get(LABELS)
        if ids is None or self._info.masked_lm or not isinstance(labels, torch.Tensor):
            return
        if labels.ndim != 2 or len(labels) != len(samples):
            return
        row = min(range(len(samples)), key=lambda row: len(ids.values[row]))
        sample = samples[row]
        own, stacked = as_tensor(ids.values[row]), as_tensor(named.get(IDS))
        if own is not None and stacked is not None and stacked.shape == labels.shape:
            # Otherwise the collator may have sorted the samples, and any of them can be this one.
            in_place = same(stacked[row, : len(own)], own)
            labels = labels[row : row + 1] if in_place else labels

        def alone() -> list[Any] | None:
            try:
                return _trained(self._collate_fn([copied(sample)])[LABELS])
            except Exception:  # A collator may need several samples, and then cannot be checked.
                return None

        with preserve_rng_state():
            expected = alone()
            if expected is None or any(_trained(found) == expected for found in labels):
                return
            drawn = any(alone() != expected for _ in range(32))
        if not drawn:
            raise FixkitError(
                "The collator cannot stack this batch, and gives a padded sample other 'labels' "
                "than it gives that sample alone. Pad in the collator."
            )
        self._add_finding(
            "warning",
            "The collator draws 'labels' at random, so padding may change its choice.",
            "Make sure that it draws among the real tokens only.",
            topic="random labels",
        )

    def _add_finding(
        self, status: Status, seen: str, done: str, setting: str = _PAD, topic: str = ""
    ) -> None:
        self._notify(Finding("collate", status, seen, done, setting, topic))


def _fields(groups: Mapping[Path, list[Field]]) -> list[Field]:
    return [field for group in groups.values() for field in group]


def _trained(labels: torch.Tensor) -> list[Any]:
    return labels[labels != IGNORE].tolist()


def _wider_ids(batch: Any, plan: PaddingPlan) -> int:
    """Return the width of the ids, if the collator padded them beyond the other token fields."""
    named = members(batch) or {}
    ids: Any = named.get(IDS)
    if not is_array(ids) or ids.ndim != 2:
        return 0
    width = int(ids.shape[1])
    others: list[Any] = [named.get(field.key) for field in plan.tokens] + [named.get(LABELS)]
    behind = any(is_array(other) and other.shape[1:2] == (plan.width,) for other in others)
    return width if behind and width > plan.width else 0


def labels_too_short(batch: Any, info: ModelInfo) -> bool:
    """Whether a batch has one label for each real token, but inputs that are padded wider."""
    if not isinstance(batch, Mapping) or info.encoder_decoder:
        return False
    labels, mask = batch.get(LABELS), batch.get(MASK)
    if not (isinstance(labels, torch.Tensor) and isinstance(mask, torch.Tensor)):
        return False
    if labels.ndim != 2 or mask.ndim != 2 or not 1 < labels.shape[1] < mask.shape[1]:
        return False
    return not labels.is_floating_point() and bool((mask.sum(1) == labels.shape[1]).all())
