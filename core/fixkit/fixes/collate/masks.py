"""Brings a mask of targets, such as ``assistant_masks``, into labels that were made without it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from fixkit.fixes.collate.arrays import (
    same,
)
from fixkit.fixes.collate.eos import Sample, matrix
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK
from fixkit.fixes.collate.values import members


def mask_keys(samples: Sequence[Any], names: Sequence[str]) -> list[str]:
    """Return those of ``names`` that some sample has."""
    rows = [members(sample) or {} for sample in samples]
    return [name for name in names if any(row.get(name) is not None for row in rows)]


def wrongly_trained(
    batch: Mapping[Any, Any], samples: Sequence[Any], keys: Sequence[str]
) -> torch.Tensor | None:
    """Return the labels, ``[B, S]``, that the masks rule out. None if that cannot be told."""
    ids, labels, mask = (matrix(batch.get(key)) for key in (IDS, LABELS, MASK))
    if ids is None or labels is None or ids.shape != labels.shape:
        return None
    own = [Sample(sample) for sample in samples]
    ruled_out = [out for sample in own if (out := _ruled_out(sample, keys)) is not None]
    if len(ruled_out) != len(own):
        return None
    ignored = labels == IGNORE
    shift = 0 if ((labels == ids) | ignored).all() else 1
    if shift and not ((labels[:, :-1] == ids[:, 1:]) | ignored[:, :-1]).all():
        return None
    # With shifted labels, a token's mask applies to the label before it.
    marks = [pad(row[shift:], (0, shift)) for row in ruled_out]

    result = torch.zeros(ids.shape, dtype=torch.bool)
    if len(ids) == 1 < len(own):  # The collator has joined the samples.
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
        if place is None and shift and sample.ids is not None:  # The ids have lost their last.
            place, flags = Sample(sample.ids[:-1]).place_in(ids[row], kept), flags[:-1]
        if place is None:
            return None
        result[row, place[0]] = flags[place[1]]
        if shift and (start := place[0].indices(ids.shape[1])[0]):  # Padding predicts the first.
            result[row, start - 1] = ruled_out[row][0]
    return result & ~ignored


def _ruled_out(sample: Sample, keys: Sequence[str]) -> torch.Tensor | None:
    if sample.ids is None:
        return None
    result = torch.zeros(len(sample.ids), dtype=torch.bool)
    for key in keys:
        if sample.fields.get(key) is not None:
            if (values := sample.beside_ids(key)) is None:
                return None
            result |= values == 0
    return result
