"""Applies a loss mask, such as ``assistant_masks``, to labels that were made without it.

``LabelRepair`` does so in a padded batch, and ``Collator`` in columns before it pads them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from fixkit.fixes.collate.columns import Columns, is_per_token, token_tensor
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, LOSS_MASKS, MASK
from fixkit.fixes.collate.labels.eos import Sample
from fixkit.fixes.collate.labels.shift import label_shift
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.reporting import Reporter
from fixkit.fixes.collate.samples import as_matrix, like, members, same


def mask_keys(samples: Sequence[Any], names: Sequence[str]) -> list[str]:
    """Return those of ``names`` that some sample has."""
    records = [members(sample) or {} for sample in samples]
    return [name for name in names if any(record.get(name) is not None for record in records)]


def wrongly_trained(
    batch: Mapping[Any, Any], samples: Sequence[Any], keys: Sequence[str]
) -> torch.Tensor | None:
    """Return the labels, ``[B, S]``, that the masks exclude. None if they cannot be aligned."""
    ids, labels, mask = (as_matrix(batch.get(key)) for key in (IDS, LABELS, MASK))
    if ids is None or labels is None or ids.shape != labels.shape:
        return None
    own = [Sample(sample) for sample in samples]
    excluded = [out for sample in own if (out := _excluded(sample, keys)) is not None]
    if len(excluded) != len(own):
        return None
    ignored = labels == IGNORE
    if (shift := label_shift(ids, labels)) is None:
        return None
    # With shifted labels, a token's mask applies to the label before it.
    marks = [pad(flags[shift:], (0, shift)) for flags in excluded]

    result = torch.zeros_like(ids, dtype=torch.bool)
    if len(ids) == 1 < len(own):  # The collator has concatenated the samples.
        joined = torch.cat([sample.ids for sample in own if sample.ids is not None])
        if not same(ids[0, : len(joined)], joined):
            return None
        result[0, : len(joined)] = torch.cat(marks)
        return result & ~ignored
    if len(ids) != len(own):
        return None
    for row, sample in enumerate(own):
        kept = mask[row] if mask is not None and mask.shape == ids.shape else None
        place, flags = sample.place_in(ids[row], kept), marks[row]
        if place is None and shift and sample.ids is not None:  # The shift dropped the last id.
            place, flags = Sample(sample.ids[:-1]).place_in(ids[row], kept), flags[:-1]
        if place is None:
            return None
        result[row, place[0]] = flags[place[1]]
        if shift and (start := place[0].indices(ids.shape[1])[0]):  # A pad predicts token 0.
            result[row, start - 1] = excluded[row][0]
    return result & ~ignored


def _excluded(sample: Sample, keys: Sequence[str]) -> torch.Tensor | None:
    if sample.ids is None:
        return None
    result = torch.zeros_like(sample.ids, dtype=torch.bool)
    for key in keys:
        if sample.fields.get(key) is not None:
            if (values := sample.beside_ids(key)) is None:
                return None
            result |= values == 0
    return result


def with_labels(columns: Columns, info: ModelInfo, reporter: Reporter, *, always: bool) -> Columns:
    """Set the labels that a loss mask excludes to -100.

    Missing labels are copied from the ids if there is a loss mask, or if ``always`` is true.
    """
    masks = [key for key in LOSS_MASKS if is_per_token(columns, key)]
    if info.encoder_decoder or info.encoder_only or "label" in columns:
        return columns
    for key in LOSS_MASKS:
        if key in columns and key not in masks and any(mask is not None for mask in columns[key]):
            _unapplied(key, f"does not have one value for each of the {IDS}", reporter)
    if LABELS in columns:
        if masks and not is_per_token(columns, LABELS):
            _unapplied(masks[0], "is not as long as the labels", reporter)
        if not masks or not is_per_token(columns, LABELS):
            return columns
    elif not (always or (masks and (info.accepts(LABELS)))):
        return columns
    elif is_per_token(columns, MASK):
        masks.append(MASK)
    own = columns.get(LABELS, columns[IDS])
    pairs = [
        (token_tensor(columns, IDS, n), token_tensor(columns, LABELS, n)) for n in range(len(own))
    ]
    ids, given = zip(*pairs, strict=True)
    real = pad_sequence([torch.ones_like(tokens) for tokens in ids], True)
    shift = label_shift(
        pad_sequence(list(ids), True), pad_sequence(list(given), True, IGNORE), real
    )
    if shift is None:
        _unapplied(masks[0], "marks tokens that cannot be found in the labels", reporter)
        return columns
    labels = []
    for index, (_, array) in enumerate(pairs):
        for key in masks:  # With shifted labels, a token's mask applies to the label before it.
            excluded = pad(token_tensor(columns, key, index)[shift:] == 0, (0, shift))
            array = array.masked_fill(excluded[: len(array)], IGNORE)
        labels.append(like(own[index], array))
    return {**columns, LABELS: labels}


def _unapplied(key: str, reason: str, reporter: Reporter) -> None:
    reporter.warn(f"{key!r} {reason}, so it is not applied.", "Put -100 in the labels yourself.")
