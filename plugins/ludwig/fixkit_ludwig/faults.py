"""Tries Ludwig's own functions, so that the report blames it only for faults that it still has."""

from __future__ import annotations

import functools

import torch
from ludwig.utils import llm_utils

from fixkit import Finding
from fixkit_ludwig import notes
from fixkit_ludwig.rows import Ids, special_ids

_PAD, _BOS, _EOS, _WORD = 1, 2, 3, 4


@functools.cache
def cured() -> frozenset[Finding]:
    """Return the findings that would be untrue of this Ludwig."""
    keeps_pad = _keeps([_WORD, _PAD, _WORD])
    outcomes = {
        notes.NO_BOS: _keeps([_WORD], bos=None),
        notes.BEFORE_BOS: _keeps([_WORD, _BOS, _WORD]),
        notes.PAD_IN_PROMPT: keeps_pad,
        notes.PAD_IN_TARGET: keeps_pad,
        notes.UNMASKED: _masks_padding(),
    }
    return frozenset(finding for finding, is_cured in outcomes.items() if is_cured)


def _keeps(ids: Ids, bos: int | None = _BOS) -> bool:
    try:
        kept = llm_utils.remove_left_padding(torch.tensor([_PAD, *ids]), special_ids(_PAD, bos))
    except TypeError:
        return False
    return bool(kept[0].tolist() == ids)


def _masks_padding() -> bool:
    rows = torch.tensor([[_PAD, _WORD], [_WORD, _WORD]])
    try:
        _, mask = llm_utils.generate_merged_ids(rows, rows, special_ids(_PAD, _BOS, _EOS))
    except TypeError:
        return False
    return not mask[0, 0]
