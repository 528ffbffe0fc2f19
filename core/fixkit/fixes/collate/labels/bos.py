"""Drops the second BOS of text that got one from its chat template and one from its tokenizer.

``LabelRepair`` does so in a padded batch, and ``Collator`` in columns before it pads them.
"""

from collections.abc import Mapping
from typing import Any

import torch

from fixkit.fixes.collate.columns import Columns, is_per_token, per_token_keys, slice_samples
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS, fill_for
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.samples import as_matrix, as_tensor, first_leaf, is_integer, with_members


def doubled_bos_in_batch(batch: Any, info: ModelInfo) -> dict[int, int]:
    """Return the samples of a batch that start with two BOS, each with the first one's position."""
    if info.bos_id is None or not isinstance(batch, Mapping):
        return {}
    ids, mask = as_matrix(batch.get(IDS)), as_matrix(batch.get(MASK))
    if ids is None:
        return {}
    if mask is None or mask.shape != ids.shape:
        mask = ids != info.pad_id  # If BOS is also the pad token, none counts as doubled.
    real = mask != 0
    bos = real & (ids == info.bos_id)
    doubled = (real.cumsum(1) == 1)[:, :-1] & bos[:, :-1] & bos[:, 1:]
    if info.bos_id in info.eos_ids:  # In joined texts, one's EOS is followed by the next one's BOS.
        doubled &= ~(bos[:, 1:] & bos[:, :-1] & ~doubled).any(1, keepdim=True)
    return dict(doubled.nonzero().tolist())


def with_one_bos(batch: Mapping[Any, Any], doubled: dict[int, int], info: ModelInfo) -> Any:
    """Drop the first token of the ``doubled`` samples of a batch. None if that is not safe."""
    ids = batch[IDS]
    count, width = ids.shape
    fields = {
        key: value
        for key, value in batch.items()
        if isinstance(value, torch.Tensor) and value.shape[:2] == ids.shape
    }
    # Any other field may hold token offsets, such as the span of an answer.
    others = [key for key, value in batch.items() if key not in fields and value is not None]
    if IDS not in fields or POSITIONS in batch or set(others) - {LABELS}:
        return None
    if others and not info.encoder_decoder and is_integer(as_tensor(batch[LABELS])):
        return None
    if info.encoder_decoder:
        fields = {k: v for k, v in fields.items() if k != LABELS and not k.startswith("decoder_")}
    every = len(doubled) == count
    if not every and MASK not in fields:
        return None
    left = info.pads_left or any(doubled.values())
    left = left or (MASK in fields and not fields[MASK][:, 0].all())

    places = torch.arange(width, device="cpu").repeat(count, 1)
    for row, at in doubled.items():  # An index of -1 is padding.
        if left and not every:
            places[row, : at + 1] -= 1
        else:
            places[row, at:] += 1
            places[row, -1] = -1
    places = places[:, :-1] if every else places
    new = {}
    for key, value in fields.items():
        new[key] = value[torch.arange(count, device="cpu")[:, None], places]
        new[key][places < 0] = fill_for(key, info.pad_id)
    if LABELS in new and new[LABELS].ndim == 2:
        for row, at in doubled.items():
            first = at + (left and not every)
            if new[LABELS][row, first] == info.bos_id:  # Nothing comes before to predict it.
                new[LABELS][row, first] = IGNORE
    return with_members(batch, new)


def doubled_bos_in_columns(columns: Columns, bos: int) -> list[int]:
    """Return the indices of the samples in ``columns`` that start with two BOS."""
    doubled = [
        row for row, ids in enumerate(columns[IDS]) if len(ids) > 1 and ids[0] == bos == ids[1]
    ]
    return (
        [row for row in doubled if columns[MASK][row][0]]
        if is_per_token(columns, MASK)
        else doubled
    )


def without_first_token(columns: Columns, doubled: list[int]) -> Columns | None:
    """Drop the first token of the ``doubled`` samples. None if another field may hold offsets."""
    keys = per_token_keys(columns)
    others = {key: first_leaf(columns[key]) for key in columns if key not in keys}
    if POSITIONS in columns or any(_may_be_offset(*other) for other in others.items()):
        return None
    return slice_samples(columns, dict.fromkeys(doubled, slice(1, None)), keys)


def _may_be_offset(key: Any, value: Any) -> bool:
    if key in (LABELS, "label"):
        return is_integer(as_tensor(value))
    return not isinstance(value, str)
