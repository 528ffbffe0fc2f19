"""Pads columns into a batch: each field's side and pad value, and the masks that go with it."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.bad_data import misaligned
from fixkit.fixes.collate.columns import Columns, sub_columns
from fixkit.fixes.collate.fields import (
    IDS,
    IGNORE,
    LABELS,
    MASK,
    POSITIONS,
    Role,
    dotted,
    field_role,
    fill_for,
    is_ids,
    mask_key_for,
    sibling,
)
from fixkit.fixes.collate.labels.shift import label_shift
from fixkit.fixes.collate.limits import check_padding
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.probe import PaddingSupport, position_ids
from fixkit.fixes.collate.ragged import Ragged, holds_numbers
from fixkit.fixes.collate.reporting import Reporter, current_trainer
from fixkit.fixes.collate.samples import Path, align_labels, copied

_KEYS = frozenset({IDS, MASK, LABELS, "token_type_ids"})


@dataclass(frozen=True)
class PaddingRules:
    """The settings for every field of a batch. ``support`` is None without a model."""

    info: ModelInfo
    support: PaddingSupport | None
    left: bool
    fill: Mapping[str, float]
    reporter: Reporter


def pad_columns(columns: Columns, rules: PaddingRules, path: Path = ()) -> dict[Any, Any]:
    """Return the padded batch. ``path`` leads to these columns in a nested sample."""
    special = path or rules.left or rules.fill or (rules.support and rules.support.right_problem)
    if not special and rules.info.accepts(MASK):
        tokens = _pad_token_lists(columns, rules.info.pad_id)
        if tokens is not None:
            return tokens
    if LABELS in columns and MASK in columns and not rules.info.encoder_decoder:
        fill = int(rules.fill.get(LABELS, IGNORE))
        if (aligned := align_labels(columns[LABELS], columns[MASK], fill)) is not None:
            columns = {**columns, LABELS: aligned}
    batch: dict[Any, Any] = {}
    fields: dict[Any, Ragged] = {}
    for key, values in columns.items():
        if (inner := sub_columns(values, (*path, key))) is not None:
            batch[key] = pad_columns(inner, rules, (*path, key))
        elif holds_numbers(values, (*path, key)):
            fields[key] = Ragged(values, (*path, key))
            batch[key] = None
        else:
            batch[key] = None if all(value is None for value in values) else copied(values)
    _DictPadder(batch, fields, rules, path).fill_in()
    return batch


class _DictPadder:
    """Pads the numeric fields of one dict, which share their masks and their padding side."""

    def __init__(
        self, batch: dict[Any, Any], fields: dict[Any, Ragged], rules: PaddingRules, path: Path
    ) -> None:
        self.batch = batch
        self.fields = fields
        self.rules = rules
        self.path = path
        self.texts = [key for key, field in fields.items() if is_ids(key) and field.axes]
        self.owner: dict[Any, str] = {}
        self.left = {key: self._left_axes(key) for key in fields}

    def fill_in(self) -> None:
        for key, field in self.fields.items():
            self.batch[key] = self._dense(key, field)
        for key in self.texts:
            self._check_mask(key)
        self._check_labels()
        for key, field in self.fields.items():
            if field.axes:
                self._describe_padding(key, field)
        for key in self.texts:
            if self.fields[key].padded:
                self._match_unpadded(key)

    def _left_axes(self, key: Any) -> set[int]:
        """Return the axes to pad on the left, and record which ids the field is aligned with."""
        field, info, support = self.fields[key], self.rules.info, self.rules.support
        left = self.rules.left and not (support and support.left_problem)
        decoded = info.encoder_decoder or "decoder_input_ids" in self.fields
        if str(key).startswith("decoder_") or (key == LABELS and decoded):
            left, texts = False, [text for text in self.texts if text.startswith("decoder_")]
        elif not self.texts:
            return {field.axes} - {0} if left else set()
        else:
            texts = [text for text in self.texts if not text.startswith("decoder_")]
        texts.sort(key=lambda text: (text != key, mask_key_for(text) != key))
        for text in texts:
            ids = self.fields[text]
            axes = [field.axes] if field.axes == ids.axes else range(1, field.axes + 1)
            extent = ids.extent(ids.axes)
            if found := {axis for axis in axes if field.extent(axis) == extent}:
                self.owner[key] = text
                return found if left else set()
        return set()

    def _dense(self, key: Any, field: Ragged) -> torch.Tensor:
        fill = self.rules.fill.get(key, fill_for(key, self.rules.info.pad_id))
        dtype = field.dtype_for(fill)
        integers = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        if integers and field_role(key) in (Role.TOKENS, Role.LABELS, Role.INDICES):
            dtype = torch.long
        return field.dense(fill, self.left[key], dtype)

    def _check_mask(self, key: str) -> None:
        mask, ids = mask_key_for(key), self.fields[key]
        if mask in self.fields and self.fields[mask].axes == ids.axes == 1:
            pairs = zip(self.fields[mask].extent(1), ids.extent(1), strict=True)
            for index, (ours, theirs) in enumerate(pairs):
                if ours != theirs:
                    raise FixkitError(
                        f"Sample {index}, key {dotted((*self.path, mask))}, has {ours[0]} values "
                        f"for {theirs[0]} tokens in {key!r}. Give it one for each token."
                    )

    def _check_labels(self) -> None:
        """Look for labels that are misaligned with their tokens, which padding would hide."""
        ids, labels, info = self.fields.get(IDS), self.fields.get(LABELS), self.rules.info
        if self.path or ids is None or labels is None or LABELS in self.owner:
            return
        if not (ids.axes == labels.axes == 1 and ids.shape == labels.shape):
            return
        pairs = enumerate(zip(labels.extent(1), ids.extent(1), strict=True))
        wrong = ((index, own[0], tokens[0]) for index, (own, tokens) in pairs if own != tokens)
        if (found := next(wrong, None)) is None:
            return
        error = misaligned(found[0], LABELS, *found[1:])
        trainer = current_trainer()
        if trainer is not None and trainer.own_loss is not None and trainer.own_loss.per_token:
            raise error
        if info.causal or (info.encoder_only and labels.padded):
            self.rules.reporter.warn(str(error), "", topic="misaligned labels")

    def _describe_padding(self, key: Any, field: Ragged) -> None:
        """Add the field's mask, and its lengths where no mask tells exactly what is padding."""
        kind, mask = field_role(key), mask_key_for(key)
        exact = False
        if kind in (Role.TOKENS, Role.OTHER) and mask not in self.batch:
            real = field.mask(self.left[key])
            exact = self._add(mask, real.long() if key in self.texts else real)
        if not field.padded:
            return
        if kind is Role.OTHER and key not in self.rules.fill:
            name = dotted((*self.path, key))
            self.rules.reporter.warn(
                f"The field {name} is padded with 0, which is a guess.",
                f"Give a value that its reader ignores, as in Collator(fill={{{key!r}: 0}}).",
            )
        if not exact:
            exact = self._is_marked_elsewhere(key, field)
        if exact and not field.has_empty_entries:
            return
        lengths = field.lengths(self.left[key])
        name = f"{key}_lengths"
        if name in self.batch:
            raise FixkitError(
                f"The key {dotted((*self.path, name))} is needed for the lengths of {key!r}, "
                "but the samples already have it. Rename it."
            )
        if self._add(name, lengths if field.axes > 1 else lengths[0]):
            return
        masked = mask in self.batch or mask_key_for(self.owner.get(key)) in self.batch
        unseen = key == IDS and self.rules.info.causal and not self.left[key]
        if kind in (Role.TOKENS, Role.INDICES) and not (masked or unseen):
            self.rules.reporter.warn(
                f"The field {key!r} is padded, and the model's forward names no {mask!r}.",
                "Make sure that the code which reads it ignores the padding.",
            )

    def _is_marked_elsewhere(self, key: Any, field: Ragged) -> bool:
        """Whether the field's pad value, or a mask in the batch, marks its padding exactly."""
        kind = field_role(key)
        if kind in (Role.TOKENS, Role.OTHER):
            name = mask_key_for(key)
        elif key in self.owner:
            name = mask_key_for(self.owner[key])
        elif kind is Role.MASK:
            name = key
        else:
            return kind is Role.LABELS and not field.count(self.rules.fill.get(key, IGNORE))
        mask = self.batch.get(name)
        real = field.mask(self.left[key])
        return isinstance(mask, torch.Tensor) and torch.equal(mask.ne(0).to(real.device), real)

    def _match_unpadded(self, key: str) -> None:
        """Make a padded sample give the same logits and loss as it does alone, or else warn."""
        support, warn = self.rules.support, self.rules.reporter.warn
        if not self.left[key]:
            if support and key == IDS and self.rules.left and support.left_problem:
                warn(support.left_problem, f"{key!r} is padded on the right instead.")
            if support and key == IDS and support.right_problem:
                warn(support.right_problem, f"Batch samples whose {key!r} are of equal length.")
            return
        real = self.fields[key].mask(self.left[key])
        given = self.batch.get(mask_key_for(key))
        if isinstance(given, torch.Tensor) and given.shape == real.shape:
            kept = given.ne(0)
        else:
            kept = real
        labels = sibling(key, LABELS)
        if self.owner.get(labels) == key and self._predicts_next(key, labels):
            # Unpadded, the first token is never predicted. Here the last pad would predict it.
            first = real & ~real.roll(1, -1)
            first[..., 0] = False
            self.batch[labels] = self.batch[labels].masked_fill(first, IGNORE)

        name = sibling(key, POSITIONS)
        if name in self.batch:
            return
        if support is None:
            self._add(name, position_ids(kept, 0))
            warn(
                f"{key!r} is padded on the left, with {name} that start at 0.",
                "That is wrong for some models; pass model= to the Collator to have it tested.",
            )
        elif support.first_position is not None and (
            support.needs_positions or labels in self.batch
        ):
            self._add(name, position_ids(kept, support.first_position))

    def _predicts_next(self, key: str, labels_key: str) -> bool:
        ids, labels = self.batch[key], self.batch[labels_key]
        support = self.rules.support
        if labels.shape != ids.shape or (support and support.bidirectional):
            return False
        shift = label_shift(ids, labels, self.batch.get(mask_key_for(key)))
        return shift == 0 or (shift is None and self.rules.info.causal)

    def _add(self, key: str, value: Any) -> bool:
        """Add a key, unless ``forward`` would get it and does not name it."""
        if self.path or self.rules.info.accepts(key):
            self.batch[key] = value
            return True
        return False


def _pad_token_lists(columns: Columns, pad_id: int) -> dict[str, Any] | None:
    """A shortcut for flat token ids that are padded on the right. None for other columns."""
    if IDS not in columns or not columns.keys() <= _KEYS:
        return None
    lists = {key: [_as_list(value) for value in values] for key, values in columns.items()}
    if not all(
        sample and type(sample[0]) is int for samples in lists.values() for sample in samples
    ):
        return None
    lengths = list(map(len, lists[IDS]))
    lists.setdefault(MASK, [[1] * length for length in lengths])
    batch = {}
    for key, samples in lists.items():
        sizes = list(map(len, samples))
        check_padding([len(samples), max(sizes)], sum(sizes), samples, (key,))
        try:
            batch[key] = _stacked(samples, fill_for(key, pad_id))
        except (TypeError, OverflowError):
            return None
        if key == MASK and any(sample.count(1) != len(sample) for sample in samples):
            return None
        own_length = key == LABELS and max(sizes) != max(lengths)
        if sizes != lengths and (not own_length or any(IGNORE in sample for sample in samples)):
            return None
    return batch


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        value = value.tolist() if value.dtype == torch.long and value.is_cpu else None
    elif isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype == "int64" else None
    return value if type(value) is list else []


def _stacked(samples: list[list[int]], fill: int) -> torch.Tensor:
    width = max(map(len, samples))
    flat, padding = array("q"), array("q", [fill])
    for sample in samples:
        flat.fromlist(sample)  # This refuses floats and strings.
        flat.extend(padding * (width - len(sample)))
    return torch.frombuffer(flat, dtype=torch.long).view(len(samples), width)
