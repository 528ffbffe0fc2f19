"""Joins what a collator made of each sample alone into one padded batch.

The collator never sees the padding, so each row is what its sample gets at batch size 1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fixkit.fixes.collate.fields import IDS, LABELS, MASK, POSITIONS, Role, field_role, fill_for
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.own_loss import OwnLoss
from fixkit.fixes.collate.ragged import Ragged
from fixkit.fixes.collate.samples import is_array, like, with_members
from fixkit.fixes.collate.shapes import fields_of

Fields = dict[Any, Any]


def merged(parts: Sequence[Any], fill: Mapping[str, float]) -> Any:
    """Return the batch. None if a field that differs has no fill, or the parts cannot be joined."""
    batch = _joined([fields_of(part) for part in parts], fill, {})
    if batch is None:
        return None
    return batch[0] if is_array(parts[0]) else with_members(parts[0], batch)


def merged_tokens(
    parts: Sequence[Any], fill: Mapping[str, float], info: ModelInfo, loss: OwnLoss, *, proved: bool
) -> Any:
    """Return the batch with its token fields padded on the right, and masked. None if it cannot be.

    If it is ``proved`` that the model's own loss reads the batch, the mask hides any field that has
    a value for each token. Otherwise only fields whose names give their pad value are padded.
    """
    if loss.pad_id is None or not all(isinstance(part, Mapping) for part in parts):
        return None
    records = [dict(part) for part in parts]
    if not all(_is_row(record.get(IDS)) and record[IDS].ndim == 2 for record in records):
        return None
    keys = _token_keys(records, info, loss)
    width = max(record[IDS].shape[1] for record in records)
    if width > (loss.max_width or width) or not all(_make_paddable(r, keys) for r in records):
        return None
    if MASK not in records[0] and info.accepts(MASK):
        keys.append(MASK)
        for record in records:
            record[MASK] = like(record[IDS], torch.ones(record[IDS].shape, dtype=torch.long))
    decoded = [key for key in records[0] if info.encoder_decoder and _is_decoders(key)]
    if any(len({r[key].shape[1:2] for key in decoded if _is_row(r[key])}) > 1 for r in records):
        return None
    known = [key for key in (*keys, *decoded) if proved or field_role(key) is not Role.OTHER]
    own = {key: fill_for(key, loss.pad_id) for key in known}
    # The proof rests on these values. A classifier finds its last token by the pad id.
    needed = (Role.LABELS, Role.MASK) if loss.per_token else (Role.LABELS, Role.MASK, Role.TOKENS)
    fixed = {key: own[key] for key in own if proved and field_role(key) in needed}
    batch = _joined(records, {**own, **fill, **fixed}, dict.fromkeys(keys, width))
    return None if batch is None else with_members(parts[0], batch)


def _is_row(value: Any) -> bool:
    """Whether ``value`` is an array whose first axis is a batch of one."""
    return is_array(value) and value.ndim > 0 and len(value) == 1


def _is_decoders(key: Any) -> bool:
    return key == LABELS or str(key).startswith("decoder_")


def _token_keys(records: list[Fields], info: ModelInfo, loss: OwnLoss) -> list[Any]:
    """Return the fields that have a value for each token, or for each that the mask keeps."""
    keys = []
    for key in records[0]:
        values: list[Any] = [record.get(key) for record in records]
        if info.encoder_decoder and _is_decoders(key):
            continue
        if not all(_is_row(value) and value.ndim > 1 for value in values):
            continue
        lengths = [value.shape[1] for value in values]
        if key == LABELS and not loss.per_token and len(set(lengths)) == 1:
            continue
        # Other lengths that agree may do so by chance, unless they vary.
        as_wide = lengths == [record[IDS].shape[1] for record in records]
        real = lengths == [int(_kept(record).sum()) for record in records]
        if as_wide or (real and (key == LABELS or len(set(lengths)) > 1)):
            keys.append(key)
    return keys


def _kept(record: Fields) -> torch.Tensor:
    """Return which of a part's tokens are real, ``[S]``."""
    mask: Any = record.get(MASK)
    ids = record[IDS]
    if not is_array(mask) or mask.shape != ids.shape:
        return torch.ones(ids.shape[1], dtype=torch.bool, device="cpu")
    return torch.as_tensor(mask)[0].ne(0).cpu()


def _make_paddable(record: Fields, keys: list[Any]) -> bool:
    """Put a part's real tokens first, if need be. False if padding would change its meaning."""
    width, kept = record[IDS].shape[1], _kept(record)
    if MASK in record and (MASK not in keys or record[MASK].ndim != 2):
        return False
    if POSITIONS in keys and MASK not in record:  # Without a mask, a restart marks a packed text.
        return bool((torch.as_tensor(record[POSITIONS]).diff(dim=1) == 1).all())
    if kept[: int(kept.sum())].all():
        return True
    if all(record[key].shape[1] == width for key in keys):
        return False
    # The collator padded the ids on the left, and left the labels as they were.
    for key in keys:
        if record[key].shape[1] == width:
            record[key] = record[key][:, kept.nonzero()[:, 0].tolist()]
    return True


def _joined(
    records: list[Fields], fill: Mapping[str, float], widths: Mapping[Any, int]
) -> Fields | None:
    if any(record.keys() != records[0].keys() for record in records):
        return None
    batch: Fields = {}
    for key, first in records[0].items():
        values = [record[key] for record in records]
        if all(value is None for value in values):
            batch[key] = None
        elif all(map(_is_row, values)) and len({value.ndim for value in values}) == 1:
            field = Ragged([value[0] for value in values], (key,))
            if key in widths:
                field.shape[1] = widths[key]
            if field.padded and str(key) not in fill:
                return None
            batch[key] = like(first, field.dense(fill.get(str(key), 0), ()))
        elif all(_is_one_text(value) for value in values):
            batch[key] = type(first)(value[0] for value in values)
        else:
            return None
    return batch


def _is_one_text(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) == 1 and isinstance(value[0], str)


def joins_rows(part: Any, twice: Any) -> bool:
    """Whether the collator makes a batch by joining rows, as this module does.

    ``part`` is what it made of one sample, and ``twice`` of that sample twice over. A field that
    counts the samples, as the labels of a contrastive loss do, has unequal rows there.
    """
    twos = fields_of(twice)
    for key, one in fields_of(part).items():
        two: Any = twos.get(key)
        if not is_array(one):
            continue
        if not is_array(two) or two.shape != (2, *one.shape[1:]):
            return False
        if one.ndim == 1 and not bool((two == one).all()):
            return False
    return True


def rows_if_labels_are_narrow(batch: Any) -> list[Any] | None:
    """Return a batch's rows as parts, if its labels are narrower than its ids."""
    if not isinstance(batch, Mapping):
        return None
    ids, labels = batch.get(IDS), batch.get(LABELS)
    if getattr(ids, "ndim", 0) != 2 or getattr(labels, "ndim", 0) != 2:
        return None
    count, width = batch[IDS].shape
    if batch[LABELS].shape[1] >= width:
        return None
    if not all(is_array(value) and value.shape[:1] == (count,) for value in batch.values()):
        return None
    return [
        with_members(batch, {key: value[at : at + 1] for key, value in batch.items()})
        for at in range(count)
    ]
