"""Follows our padding through a collator, and keeps it out of the labels and the attention.

The collator is given the samples twice: padded with the real fill, and padded with a marker.
Wherever the first batch holds the fill and the second the marker, the value came from padding,
however the collator copied, shifted or renamed it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fixkit.errors import FixkitError
from fixkit.fixes.collate import names
from fixkit.fixes.collate.arrays import (
    as_tensor,
    from_first,
    is_ndarray,
    until_last,
)
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IGNORE, LABELS, POSITIONS, Role, role
from fixkit.fixes.collate.values import is_array, members, with_items, with_members


def marker_for(facts: Facts) -> int:
    """Return an id that any vocabulary has, and that is no fill and no value of a mask."""
    return 6 if facts.pad_id == 7 else 7


def hide_padding(batch: Any, marked: Any, facts: Facts, derived: bool, top: bool = True) -> Any:
    """Return ``batch`` with the traced padding ignored by its labels and its attention masks.

    ``derived`` says that any labels as wide as the ids belong to them, token for token.
    """
    named, twin = members(batch), members(marked)
    if named is None or twin is None:
        if isinstance(batch, list | tuple) and isinstance(marked, list | tuple):
            pairs = zip(batch, marked, strict=False)
            items = [hide_padding(item, other, facts, derived, top=False) for item, other in pairs]
            if len(items) == len(batch) and any(members(item) is not None for item in items):
                return with_items(batch, items)
        return batch

    new: dict[Any, Any] = {}
    for key, value in named.items():
        if members(value) is not None:
            new[key] = hide_padding(value, twin.get(key), facts, derived, top=False)
        elif role(key) is Role.LABELS:
            padding = _traced(value, twin.get(key), facts)
            if padding is not None:
                new[key] = overwritten(value, padding, IGNORE)
    for key in filter(names.is_ids, named):
        if (padding := _traced(named[key], twin.get(key), facts)) is not None:
            can_add = top and isinstance(batch, Mapping)
            new.update(_hide_tokens(key, padding, {**named, **new}, facts, can_add, derived))
    return with_members(batch, new) if new else batch


def _hide_tokens(
    key: str,
    padding: torch.Tensor,
    batch: Mapping[Any, Any],
    facts: Facts,
    can_add: bool,
    derived: bool,
) -> dict[str, Any]:
    ids, new = batch[key], {}
    # Torch's default collate turns lists of ids into one tensor for each position.
    transposed = not is_array(ids) and padding.ndim == 2 and is_array(ids[0])
    rows = padding.T if transposed else padding
    own = _own_padding(batch, key, facts.pad_id)
    real = ~(rows | (own.T if transposed else own))
    before = from_first(real)
    after = until_last(real)
    packed = names.sibling(key, POSITIONS) in batch and names.mask_key(key) not in batch
    if (rows & before & after).any() and not (packed and _starts_again(batch, key, rows)):
        raise FixkitError(
            f"The collator cannot stack this batch, and padding its samples would leave a gap "
            f"inside {key!r}, because it joins their fields. Pad in the collator, after joining."
        )

    mask_key = names.mask_key(key)
    if (mask := as_tensor(batch.get(mask_key))) is not None:
        if mask.shape == padding.shape:
            new[mask_key] = overwritten(batch[mask_key], padding, 0)
        elif mask.shape == padding.shape[1:] and not is_array(ids):
            new[mask_key] = overwritten(batch[mask_key], padding[-1], 0)
    elif can_add and not packed and is_array(ids) and facts.accepts(mask_key):
        ones = (~(padding | (own & from_first(padding)))).long()
        is_tensor = isinstance(ids, torch.Tensor)
        new[mask_key] = ones.to(ids.device) if is_tensor else ones.numpy()

    # Labels that are drawn at random, or made from something else, do not carry the marker.
    labels_key = names.sibling(key, LABELS)
    labels = as_tensor(batch.get(labels_key))
    if labels is not None and labels.shape == padding.shape and derived:
        new[labels_key] = overwritten(batch[labels_key], padding, IGNORE)
    return new


def _own_padding(batch: Mapping[Any, Any], key: str, pad_id: int) -> torch.Tensor:
    """Return the pad ids that the collator itself treats as padding, and not as an EOS."""
    ids = as_tensor(batch[key])
    own = torch.tensor(False) if ids is None else ids == pad_id
    for name, ignored in ((names.mask_key(key), 0), (names.sibling(key, LABELS), IGNORE)):
        marks = as_tensor(batch.get(name))
        if marks is not None and marks.shape == own.shape:
            return own & (marks == ignored)
    return own


def _starts_again(batch: Mapping[Any, Any], key: str, padding: torch.Tensor) -> bool:
    """Whether a new sample starts after each stretch of padding in a row of joined samples."""
    positions = as_tensor(batch[names.sibling(key, POSITIONS)])
    if positions is None or positions.shape != padding.shape:
        return False
    return not positions[..., 1:][padding[..., :-1] & ~padding[..., 1:]].any()


def _traced(value: Any, marked: Any, facts: Facts) -> torch.Tensor | None:
    """Return where ``value`` holds our padding, or None if nowhere."""
    real, twin = as_tensor(value), as_tensor(marked)
    if real is None or twin is None or real.shape != twin.shape or not real.ndim:
        return None
    padding = (twin == marker_for(facts)) & ((real == facts.pad_id) | (real == 0))
    return padding if padding.any() else None


def overwritten(value: Any, where: torch.Tensor, number: int) -> Any:
    """Return ``value`` with ``number`` at ``where``. It may share memory, so it is not changed."""
    if not where.any():
        return value
    if isinstance(value, torch.Tensor):
        value = value if number >= 0 or value.dtype.is_signed else value.long()
        return value.masked_fill(where.to(value.device), number)
    if is_ndarray(value):
        result = value.astype("int64" if number < 0 and value.dtype.kind in "bu" else value.dtype)
        result[where.numpy()] = number
        return result
    if isinstance(value, list | tuple) and where.ndim == 1 and not any(map(is_array, value)):
        flags = zip(value, where.tolist(), strict=True)
        return with_items(value, [number if flag else item for item, flag in flags])
    if isinstance(value, list | tuple):
        pairs = zip(value, where, strict=True)
        return with_items(value, [overwritten(item, at, number) for item, at in pairs])
    return number
