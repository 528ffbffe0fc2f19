"""Takes the second BOS out of a batch whose text got one from its template and its tokenizer."""

from collections.abc import Mapping
from typing import Any

import torch

from fixkit.fixes.collate.eos import matrix
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, POSITIONS, fill_for
from fixkit.fixes.collate.values import with_members


def doubled_rows(batch: Any, facts: Facts) -> dict[int, int]:
    """Return the rows that start with two BOS, each with the place of the first."""
    if facts.bos_id is None or not isinstance(batch, Mapping):
        return {}
    ids, mask = matrix(batch.get(IDS)), matrix(batch.get(MASK))
    if ids is None:
        return {}
    if mask is None or mask.shape != ids.shape:
        mask = ids != facts.pad_id  # Where BOS is also the pad, that hides it, as it must.
    real = mask != 0
    bos = real & (ids == facts.bos_id)
    doubled = (real.cumsum(1) == 1)[:, :-1] & bos[:, :-1] & bos[:, 1:]
    return dict(doubled.nonzero().tolist())


def with_one_bos(batch: Mapping[Any, Any], rows: dict[int, int], facts: Facts) -> Any:
    """Return the batch without the first token of ``rows``. None if that would not be safe."""
    ids = batch[IDS]
    count, width = ids.shape
    fields = {
        key: value
        for key, value in batch.items()
        if isinstance(value, torch.Tensor) and value.shape[:2] == ids.shape
    }
    # Anything else may count tokens from the start, as the span of an answer does.
    others = [key for key, value in batch.items() if key not in fields and value is not None]
    if IDS not in fields or POSITIONS in batch or set(others) - {LABELS}:
        return None
    if facts.encoder_decoder:
        fields = {k: v for k, v in fields.items() if k != LABELS and not k.startswith("decoder_")}
    every = len(rows) == count
    if not every and MASK not in fields:
        return None
    left = facts.left or any(rows.values())
    left = left or (MASK in fields and not fields[MASK][:, 0].all())

    places = torch.arange(width).repeat(count, 1)
    for row, at in rows.items():  # A place of -1 is padding.
        if left and not every:
            places[row, : at + 1] -= 1
        else:
            places[row, at:] += 1
            places[row, -1] = -1
    places = places[:, :-1] if every else places
    new = {}
    for key, value in fields.items():
        new[key] = value[torch.arange(count)[:, None], places]
        new[key][places < 0] = fill_for(key, facts.pad_id)
    if LABELS in new and new[LABELS].ndim == 2:
        for row, at in rows.items():
            first = at + (left and not every)
            if new[LABELS][row, first] == facts.bos_id:  # Nothing comes before to predict it.
                new[LABELS][row, first] = IGNORE
    return with_members(batch, new)
