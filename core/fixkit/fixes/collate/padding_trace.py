"""Traces our padding through a user's collator, and masks it in the labels and the attention.

The collator gets the samples twice: padded with the real pad value, and padded with a marker.
Wherever the first batch holds the pad value and the second the marker, the value came from
padding, however the collator copied, shifted or renamed it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate.fields import (
    IGNORE,
    LABELS,
    POSITIONS,
    Role,
    field_role,
    is_ids,
    mask_key_for,
    sibling,
)
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.samples import (
    as_tensor,
    from_first,
    is_array,
    masked_fill,
    members,
    until_last,
    with_items,
    with_members,
)


def marker_for(info: ModelInfo) -> int:
    """Return an id that any vocabulary has, and that is neither a pad value nor a mask's value."""
    return 6 if info.pad_id == 7 else 7


def hide_padding(batch: Any, marked: Any, info: ModelInfo, derived: bool, top: bool = True) -> Any:
    """Return ``batch`` with the traced padding ignored by its labels and its attention masks.

    ``derived`` says that labels with the shape of the ids were made from them, token for token.
    """
    named, marked_fields = members(batch), members(marked)
    if named is None or marked_fields is None:
        if isinstance(batch, list | tuple) and isinstance(marked, list | tuple):
            pairs = zip(batch, marked, strict=False)
            items = [hide_padding(item, other, info, derived, top=False) for item, other in pairs]
            if len(items) == len(batch) and any(members(item) is not None for item in items):
                return with_items(batch, items)
        return batch

    new: dict[Any, Any] = {}
    for key, value in named.items():
        if members(value) is not None:
            new[key] = hide_padding(value, marked_fields.get(key), info, derived, top=False)
        elif field_role(key) is Role.LABELS:
            padding = _traced(value, marked_fields.get(key), info)
            if padding is not None:
                new[key] = masked_fill(value, padding, IGNORE)
    for key in filter(is_ids, named):
        if (padding := _traced(named[key], marked_fields.get(key), info)) is not None:
            can_add = top and isinstance(batch, Mapping)
            new.update(_hide_tokens(key, padding, {**named, **new}, info, can_add, derived))
    return with_members(batch, new) if new else batch


def _hide_tokens(
    key: str,
    padding: torch.Tensor,
    batch: Mapping[Any, Any],
    info: ModelInfo,
    can_add: bool,
    derived: bool,
) -> dict[str, Any]:
    ids, new = batch[key], {}
    # Torch's default collate turns lists of ids into one tensor for each position.
    transposed = not is_array(ids) and padding.ndim == 2 and is_array(ids[0])
    rows = padding.T if transposed else padding
    own = _own_padding(batch, key, info.pad_id)
    real = ~(rows | (own.T if transposed else own))
    before = from_first(real)
    after = until_last(real)
    packed = sibling(key, POSITIONS) in batch and mask_key_for(key) not in batch
    if (rows & before & after).any() and not (packed and _starts_again(batch, key, rows)):
        raise FixkitError(
            f"The collator cannot stack this batch, and padding its samples would leave a gap "
            f"inside {key!r}, because it joins their fields. Pad in the collator, after joining."
        )

    mask_key = mask_key_for(key)
    if (mask := as_tensor(batch.get(mask_key))) is not None:
        if mask.shape == padding.shape:
            new[mask_key] = masked_fill(batch[mask_key], padding, 0)
        elif mask.shape == padding.shape[1:] and not is_array(ids):
            new[mask_key] = masked_fill(batch[mask_key], padding[-1], 0)
    elif can_add and not packed and is_array(ids) and info.accepts(mask_key):
        ones = (~(padding | (own & from_first(padding)))).long()
        is_tensor = isinstance(ids, torch.Tensor)
        new[mask_key] = ones.to(ids.device) if is_tensor else ones.numpy()

    # Labels that are drawn at random, or made from something else, do not carry the marker.
    labels_key = sibling(key, LABELS)
    labels = as_tensor(batch.get(labels_key))
    if labels is not None and labels.shape == padding.shape and derived:
        new[labels_key] = masked_fill(batch[labels_key], padding, IGNORE)
    return new


def _own_padding(batch: Mapping[Any, Any], key: str, pad_id: int) -> torch.Tensor:
    """Return the pad ids that the collator itself treats as padding, and not as an EOS."""
    ids = as_tensor(batch[key])
    own = torch.tensor(False) if ids is None else ids == pad_id
    for name, ignored in ((mask_key_for(key), 0), (sibling(key, LABELS), IGNORE)):
        marks = as_tensor(batch.get(name))
        if marks is not None and marks.shape == own.shape:
            return own & (marks == ignored)
    return own


def _starts_again(batch: Mapping[Any, Any], key: str, padding: torch.Tensor) -> bool:
    """Whether a new sample starts after each stretch of padding in a packed row."""
    positions = as_tensor(batch[sibling(key, POSITIONS)])
    if positions is None or positions.shape != padding.shape:
        return False
    return not positions[..., 1:][padding[..., :-1] & ~padding[..., 1:]].any()


def _traced(value: Any, marked: Any, info: ModelInfo) -> torch.Tensor | None:
    """Return where ``value`` holds our padding, or None if nowhere."""
    real, other = as_tensor(value), as_tensor(marked)
    if real is None or other is None or real.shape != other.shape or not real.ndim:
        return None
    padding = (other == marker_for(info)) & ((real == info.pad_id) | (real == 0))
    return padding if padding.any() else None
