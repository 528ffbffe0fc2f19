"""Changes to the token columns of a ``Collator``'s batch, before they are padded."""

from typing import Any

import torch
from torch.nn.functional import pad

from fixkit.errors import FixkitError
from fixkit.fixes.collate.arrays import as_tensor
from fixkit.fixes.collate.columns import Columns
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, MASK, POSITIONS, TARGET_MASKS
from fixkit.fixes.collate.notices import Notices, in_trainer
from fixkit.fixes.collate.values import depth, first_leaf, like


def has_token_rows(columns: Columns) -> bool:
    """Whether every sample has one list of ``input_ids``."""
    return IDS in columns and all(depth(ids) == 1 for ids in columns[IDS])


def with_labels(columns: Columns, facts: Facts, notices: Notices, *, always: bool) -> Columns:
    """Keep out of the labels what a mask of targets rules out.

    Without labels, the ids are copied if there is such a mask, or ``always``.
    """
    masks = [key for key in TARGET_MASKS if _along_ids(columns, key)]
    if facts.encoder_decoder or facts.encoder_only or "label" in columns:
        return columns
    for key in TARGET_MASKS:
        if key in columns and key not in masks and any(mask is not None for mask in columns[key]):
            _unapplied(key, f"does not have one value for each of the {IDS}", notices)
    if LABELS in columns:
        if masks and not _along_ids(columns, LABELS):
            _unapplied(masks[0], "is not as long as the labels", notices)
        if not masks or not _along_ids(columns, LABELS):
            return columns
    elif not (always or (masks and (facts.accepts(LABELS)))):
        return columns
    elif _along_ids(columns, MASK):
        masks.append(MASK)
    own = columns.get(LABELS, columns[IDS])
    pairs = [(_numbers(columns, IDS, n), _numbers(columns, LABELS, n)) for n in range(len(own))]
    shift = next((by for by in (0, 1) if all(_copies(*pair, by) for pair in pairs)), None)
    if shift is None:
        _unapplied(masks[0], "marks tokens that cannot be found in the labels", notices)
        return columns
    labels = []
    for row, (_, array) in enumerate(pairs):
        for key in masks:  # With shifted labels, a token's mask applies to the label before it.
            ruled_out = pad(_numbers(columns, key, row)[shift:] == 0, (0, shift))
            array = array.masked_fill(ruled_out[: len(array)], IGNORE)
        labels.append(like(own[row], array))
    return {**columns, LABELS: labels}


def _copies(ids: torch.Tensor, labels: torch.Tensor, shift: int) -> bool:
    """Whether each label that is trained is the token ``shift`` places on."""
    labels = labels[: len(labels) - shift]
    return bool(((labels == ids[shift:]) | (labels == IGNORE)).all())


def _unapplied(key: str, reason: str, notices: Notices) -> None:
    if not in_trainer():  # There the guard says so.
        notices.warn(f"{key!r} {reason}, so it is not applied.", "Put -100 in the labels yourself.")


def doubled_bos(columns: Columns, bos: int) -> list[int]:
    """Return the samples that start with two BOS."""
    rows = [row for row, ids in enumerate(columns[IDS]) if len(ids) > 1 and ids[0] == bos == ids[1]]
    return [row for row in rows if columns[MASK][row][0]] if _along_ids(columns, MASK) else rows


def without_first_token(columns: Columns, rows: list[int]) -> Columns | None:
    """Drop the first token of ``rows``. None if another field may count tokens from the start."""
    keys = _token_keys(columns)
    others = [key for key in columns if key not in (*keys, LABELS, "label")]
    if POSITIONS in columns or any(not isinstance(first_leaf(columns[k]), str) for k in others):
        return None
    return _sliced(columns, dict.fromkeys(rows, slice(1, None)), keys)


def truncated(columns: Columns, facts: Facts, length: int) -> tuple[Columns, list[int]]:
    """Cut each sample to ``length`` tokens. Also return how many each one lost."""
    texts = [IDS]
    keys = _token_keys(columns)
    if facts.encoder_decoder and LABELS in columns and all(map(depth, columns[LABELS])):
        texts.append(LABELS)
        keys = list(dict.fromkeys([*keys, LABELS]))
    lost = [
        sum(max(0, len(columns[key][row]) - length) for key in texts)
        for row in range(len(columns[IDS]))
    ]
    cuts = {row: slice(length) for row, count in enumerate(lost) if count}
    if cuts and _along_ids(columns, MASK):  # Padding that a sample came with is no loss.
        for row in cuts:
            lost[row] -= int((_numbers(columns, MASK, row)[length:] == 0).sum())
    return _sliced(columns, cuts, keys), lost


def with_closing_token(cut: Columns, whole: Columns, token: int | None) -> Columns:
    """Put back the token that ends an encoder's input, such as ``[SEP]``, where it was cut off."""
    rows = zip(cut[IDS], whole[IDS], strict=True)
    return {**cut, IDS: [[*ids[:-1], token] if own[-1] == token else ids for ids, own in rows]}


def _token_keys(columns: Columns) -> list[Any]:
    return [key for key in columns if _along_ids(columns, key)]


def _along_ids(columns: Columns, key: Any) -> bool:
    return key in columns and all(
        depth(value) > 0 and len(value) == len(ids) and not isinstance(first_leaf(value), str)
        for value, ids in zip(columns[key], columns[IDS], strict=True)
    )


def _sliced(columns: Columns, cuts: dict[int, slice], keys: list[Any]) -> Columns:
    cut = {
        key: [value[cuts[row]] if row in cuts else value for row, value in enumerate(columns[key])]
        for key in (keys if cuts else ())
    }
    return {**columns, **cut}


def _numbers(columns: Columns, key: str, row: int) -> torch.Tensor:
    array = as_tensor(columns.get(key, columns[IDS])[row])
    if array is None or array.ndim != 1:
        raise FixkitError(f"Row {row}, key {key!r}, is no list of numbers. Give it one a token.")
    return array if array.is_floating_point() else array.long()
