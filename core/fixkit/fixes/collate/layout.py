"""Lays columns out as a batch: the side and fill of each field, and the masks that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate import names
from fixkit.fixes.collate.columns import Columns, sub_columns
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, POSITIONS, Role, dotted, role
from fixkit.fixes.collate.notices import Notices
from fixkit.fixes.collate.probe import Tolerance, positions
from fixkit.fixes.collate.ragged import Ragged, holds_numbers
from fixkit.fixes.collate.values import Path, copied, spread_labels


@dataclass(frozen=True)
class Rules:
    """What holds for every field of a batch. ``tolerance`` is None without a model."""

    facts: Facts
    tolerance: Tolerance | None
    left: bool
    fill: Mapping[str, float]
    notices: Notices


def lay_out(columns: Columns, rules: Rules, path: Path = ()) -> dict[Any, Any]:
    """Return the batch for one record of columns."""
    if LABELS in columns and MASK in columns and not rules.facts.encoder_decoder:
        fill = int(rules.fill.get(LABELS, IGNORE))
        if (spread := spread_labels(columns[LABELS], columns[MASK], fill)) is not None:
            columns = {**columns, LABELS: spread}
    batch: dict[Any, Any] = {}
    fields: dict[Any, Ragged] = {}
    for key, values in columns.items():
        if (inner := sub_columns(values, (*path, key))) is not None:
            batch[key] = lay_out(inner, rules, (*path, key))
        elif holds_numbers(values, (*path, key)):
            fields[key] = Ragged(values, (*path, key))
            batch[key] = None
        else:
            batch[key] = None if all(value is None for value in values) else copied(values)
    _Record(batch, fields, rules, path).fill_in()
    return batch


class _Record:
    """The numeric fields that sit side by side in one dict."""

    def __init__(
        self, batch: dict[Any, Any], fields: dict[Any, Ragged], rules: Rules, path: Path
    ) -> None:
        self.batch = batch
        self.fields = fields
        self.rules = rules
        self.path = path
        self.texts = [key for key, field in fields.items() if names.is_ids(key) and field.axes]
        self.owner: dict[Any, str] = {}
        self.left = {key: self._left_axes(key) for key in fields}

    def fill_in(self) -> None:
        for key, field in self.fields.items():
            self.batch[key] = self._dense(key, field)
        for key in self.texts:
            self._check_mask(key)
        for key, field in self.fields.items():
            if field.axes:
                self._describe_padding(key, field)
        for key in self.texts:
            if self.fields[key].padded:
                self._keep_outputs(key)

    def _left_axes(self, key: Any) -> set[int]:
        """Return the axes that are padded on the left, and note whose tokens they follow."""
        field, facts, tolerance = self.fields[key], self.rules.facts, self.rules.tolerance
        left = self.rules.left and not (tolerance and tolerance.not_left)
        decoded = facts.encoder_decoder or "decoder_input_ids" in self.fields
        if str(key).startswith("decoder_") or (key == LABELS and decoded):
            left, texts = False, [text for text in self.texts if text.startswith("decoder_")]
        elif not self.texts:
            return {field.axes} - {0} if left else set()
        else:
            texts = [text for text in self.texts if not text.startswith("decoder_")]
        texts.sort(key=lambda text: (text != key, names.mask_key(text) != key))
        for text in texts:
            ids = self.fields[text]
            axes = [field.axes] if field.axes == ids.axes else range(1, field.axes + 1)
            extent = ids.extent(ids.axes)
            if found := {axis for axis in axes if field.extent(axis) == extent}:
                self.owner[key] = text
                return found if left else set()
        return set()

    def _dense(self, key: Any, field: Ragged) -> torch.Tensor:
        fill = self.rules.fill.get(key, names.fill_for(key, self.rules.facts.pad_id))
        dtype = field.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            if isinstance(fill, float) and not fill.is_integer():
                dtype = torch.get_default_dtype() if field.axes else dtype
            elif dtype == torch.bool:
                dtype = torch.long if field.padded and fill not in (0, 1) else dtype
            elif role(key) in (Role.TOKENS, Role.LABELS, Role.INDICES) or not (
                torch.iinfo(dtype).min <= fill <= torch.iinfo(dtype).max
            ):
                dtype = torch.long
        return field.dense(fill if field.padded else 0, dtype, self.left[key])

    def _check_mask(self, key: str) -> None:
        mask, ids = names.mask_key(key), self.fields[key]
        if mask in self.fields and self.fields[mask].axes == ids.axes == 1:
            pairs = zip(self.fields[mask].extent(1), ids.extent(1), strict=True)
            for row, (ours, theirs) in enumerate(pairs):
                if ours != theirs:
                    raise FixkitError(
                        f"Row {row}, key {dotted((*self.path, mask))}, has {ours[0]} values for "
                        f"{theirs[0]} tokens in {key!r}. Give it one for each token."
                    )

    def _describe_padding(self, key: Any, field: Ragged) -> None:
        """Add the field's mask, and its lengths where no mask tells exactly what is padding."""
        kind, mask = role(key), names.mask_key(key)
        exact = False
        if kind in (Role.TOKENS, Role.OTHER) and mask not in self.batch:
            real = field.mask(self.left[key])
            exact = self._add(mask, real.long() if key in self.texts else real)
        if not field.padded:
            return
        if not exact:
            exact = self._told_by_others(key, field)
        if exact and not field.has_empty_entries:
            return
        lengths = field.lengths(self.left[key])
        name = f"{key}_lengths"
        if name in self.batch:
            raise FixkitError(
                f"The key {dotted((*self.path, name))} is needed for the lengths of {key!r}, "
                "but row 0 has it already. Rename it."
            )
        if self._add(name, lengths if field.axes > 1 else lengths[0]):
            return
        masked = mask in self.batch or names.mask_key(self.owner.get(key)) in self.batch
        unseen = key == IDS and self.rules.facts.causal and not self.left[key]
        if not (masked or unseen or kind in (Role.LABELS, Role.MASK)):
            self.rules.notices.warn(
                f"The field {key!r} is padded, and the model's forward names no {mask!r}.",
                "Make sure that the code which reads it ignores the padding.",
            )

    def _told_by_others(self, key: Any, field: Ragged) -> bool:
        """Whether the field's fill, or a mask that is in the batch, marks its padding exactly."""
        kind = role(key)
        if kind in (Role.TOKENS, Role.OTHER):
            name = names.mask_key(key)
        elif key in self.owner:
            name = names.mask_key(self.owner[key])
        elif kind is Role.MASK:
            name = key
        else:
            return kind is Role.LABELS and not field.count(self.rules.fill.get(key, IGNORE))
        mask = self.batch.get(name)
        real = field.mask(self.left[key])
        return isinstance(mask, torch.Tensor) and torch.equal(mask.ne(0).to(real.device), real)

    def _keep_outputs(self, key: str) -> None:
        """Make a padded text give the logits and loss that it gives alone, or say why not."""
        tolerance, warn = self.rules.tolerance, self.rules.notices.warn
        if not self.left[key]:
            if tolerance and key == IDS and self.rules.left and tolerance.not_left:
                warn(tolerance.not_left, f"{key!r} is padded on the right instead.")
            if tolerance and key == IDS and tolerance.not_right:
                warn(tolerance.not_right, f"Batch samples whose {key!r} are of equal length.")
            return
        real = self.fields[key].mask(self.left[key])
        given = self.batch.get(names.mask_key(key))
        if isinstance(given, torch.Tensor) and given.shape == real.shape:
            kept = given.ne(0)
        else:
            kept = real
        labels = names.sibling(key, LABELS)
        if self.owner.get(labels) == key and self._predicts_next(key, labels):
            # Alone, the first token is no target. Here the last pad would have to predict it.
            first = real & ~real.roll(1, -1)
            first[..., 0] = False
            self.batch[labels] = self.batch[labels].masked_fill(first, IGNORE)

        name = names.sibling(key, POSITIONS)
        if name in self.batch:
            return
        if tolerance is None:
            self._add(name, positions(kept, 0))
            warn(
                f"{key!r} is padded on the left, with {name} that start at 0.",
                "That is wrong for some models; pass model= to the Collator to have it tested.",
            )
        elif tolerance.first_position is not None and (
            tolerance.needs_positions or labels in self.batch
        ):
            self._add(name, positions(kept, tolerance.first_position))

    def _predicts_next(self, key: str, labels_key: str) -> bool:
        ids, labels = self.batch[key], self.batch[labels_key]
        tolerance = self.rules.tolerance
        if labels.shape != ids.shape or (tolerance and tolerance.looks_ahead):
            return False
        return self.rules.facts.causal or bool(((labels == ids) | (labels == IGNORE)).all())

    def _add(self, key: str, value: Any) -> bool:
        """Add a key, unless ``forward`` would get it and does not name it."""
        if self.path or self.rules.facts.accepts(key):
            self.batch[key] = value
            return True
        return False
