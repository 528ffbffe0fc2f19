"""Tries Ludwig's own functions, so that the report names only the faults that it still has."""

from __future__ import annotations

from typing import Any

import torch
from ludwig.utils import llm_utils

from fixkit import Finding
from fixkit_ludwig import findings
from fixkit_ludwig.token_ids import Ids, special_ids

_PAD, _BOS, _EOS, _WORD = 1, 2, 3, 4


def obsolete_findings() -> frozenset[Finding]:
    """Return the findings that describe a fault which this Ludwig no longer has."""
    keeps_pad = _keeps([_WORD, _PAD, _WORD])
    outcomes = {
        findings.NO_BOS: _keeps([_WORD], bos=None),
        findings.BEFORE_BOS: _keeps([_WORD, _BOS, _WORD]),
        findings.PAD_IN_PROMPT: keeps_pad,
        findings.PAD_IN_RESPONSE: keeps_pad,
        findings.UNMASKED_PADDING: _masks_padding(),
    }
    return frozenset(finding for finding, is_fixed in outcomes.items() if is_fixed)


def fails_on(tokenizer: Any) -> bool:
    """Whether Ludwig raises on every sample of this tokenizer."""
    return tokenizer.bos_token_id is None and findings.NO_BOS not in obsolete_findings()


def _keeps(ids: Ids, bos: int | None = _BOS) -> bool:
    try:
        kept = llm_utils.remove_left_padding(torch.tensor([_PAD, *ids]), special_ids(_PAD, bos))
    except TypeError:
        return False
    return bool(kept[0].tolist() == ids)


def _masks_padding() -> bool:
    ids = torch.tensor([[_PAD, _WORD], [_WORD, _WORD]])
    try:
        _, mask = llm_utils.generate_merged_ids(ids, ids, special_ids(_PAD, _BOS, _EOS))
    except TypeError:
        return False
    return not mask[0, 0]
