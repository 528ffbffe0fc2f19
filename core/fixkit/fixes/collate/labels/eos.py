"""Finds the real EOS tokens that a collator masked because the pad token has the same id."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK, POSITIONS, Role, field_role
from fixkit.fixes.collate.labels.shift import label_shift
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.samples import (
    as_matrix,
    as_tensor,
    from_first,
    masked_fill,
    members,
    same,
    until_last,
    with_members,
)


@dataclass
class MaskedEos:
    """The real EOS tokens that are masked in a batch.

    Attributes:
        eos: The id that stands for both padding and the end of a text.
        labels: Where the labels should hold it, ``[B, S]``.
        attention: Where the attention mask hides a real one, ``[B, S]``.
        by_samples: Whether the samples' own labels or loss masks exclude such an EOS.
        unsure: Whether some EOS cannot be distinguished from padding.
    """

    eos: int
    labels: torch.Tensor
    attention: torch.Tensor
    by_samples: bool = False
    unsure: bool = False

    def restored(self, batch: Mapping[str, Any]) -> Any:
        """Return a batch in which they are trained on and attended to."""
        new = {LABELS: masked_fill(batch[LABELS], self.labels, self.eos)}
        if self.attention.any():
            new[MASK] = masked_fill(batch[MASK], self.attention, 1)
        return with_members(batch, new)


class MaskedEosFinder(RenamedAttributes):
    """Finds the masked EOS tokens of a batch in which no EOS is trained.

    Args:
        info: What is known of the model.
        any_eos: Whether to look for an EOS that is not used for padding too.
    """

    _any_eos = False

    def __init__(self, info: ModelInfo, *, any_eos: bool = False) -> None:
        self._info = info
        self._any_eos = any_eos

    def __call__(
        self, batch: Mapping[Any, Any], samples: Sequence[Any], *, thorough: bool = True
    ) -> MaskedEos | None:
        """Return the masked EOS tokens of ``batch``, which was made from ``samples``.

        Unless ``thorough``, it returns None as soon as it is clear that none can be restored.
        """
        info = self._info
        if (labels := _matrix(batch.get(LABELS))) is None:
            return None
        values = labels.numpy()  # At these sizes numpy is several times as fast.
        for stop in info.eos_ids:
            if np.count_nonzero(values == stop):
                return None
        ids, mask = _matrix(batch.get(IDS)), _matrix(batch.get(MASK))
        if ids is None or len(ids) != len(labels):
            return None
        mask = mask if mask is not None and mask.shape == ids.shape else None
        eos = self._masked_id(ids, mask)
        if eos is None or not (thorough or info.encoder_decoder or _holds(eos, ids, mask, samples)):
            return None
        is_plain = mask is not None and POSITIONS not in batch and not info.encoder_decoder
        if is_plain and (found := _in_plain_batch(ids, labels, mask, samples, eos)) is not None:
            return found
        own = [Sample(sample) for sample in samples] if len(samples) == len(ids) else []
        if info.encoder_decoder:
            return _in_decoder_labels(labels, own, eos)
        if (shift := label_shift(ids, labels)) is None:
            return None

        positions = as_matrix(batch.get(POSITIONS))
        starts = torch.zeros_like(ids, dtype=torch.bool)
        if positions is not None and positions.shape == ids.shape:
            starts = positions == 0
        ignored = labels == IGNORE
        if not shift:
            return _in_causal_labels(ids, ~ignored, mask, starts, own, eos)
        # The collator shifted the labels. Undo that, with the token that the ids lost.
        width = ids.shape[1]
        lost = [int(s.ids[width]) if s.ids is not None and len(s.ids) > width else -1 for s in own]
        last = torch.where(ignored[:, -1], torch.tensor(lost or -1, device="cpu"), labels[:, -1])
        found = _in_causal_labels(
            torch.column_stack([ids, last]),
            pad(~ignored, (1, 0)),
            None if mask is None else pad(mask, (0, 1)),
            pad(starts, (0, 1)),
            own,
            eos,
        )
        found.labels, found.attention = found.labels[:, 1:], found.attention[:, :-1]
        # There the mask may end one short of the text, which does no harm.
        found.attention &= found.labels.any()
        return found

    def _masked_id(self, ids: torch.Tensor, mask: torch.Tensor | None) -> int | None:
        """Return the EOS that is also the pad token, or that this batch is padded with."""
        info = self._info
        if info.pad_id in info.eos_ids:
            return info.pad_id
        if mask is not None:
            padding = ids[mask == 0].unique().tolist()
            if len(padding) == 1 and padding[0] in info.eos_ids:
                return int(padding[0])
        if not self._any_eos:
            return None
        return next((eos for eos in sorted(info.eos_ids) if (ids == eos).any()), None)


def _matrix(value: Any) -> torch.Tensor | None:
    """Return a field, ``[B, S]``, that holds whole numbers."""
    if type(value) is torch.Tensor and value.dtype == torch.int64 and value.is_cpu:
        return value if value.ndim == 2 and not value.is_nested and value.numel() else None
    matrix = as_matrix(value)
    return None if matrix is None else matrix.long()


def _holds(eos: int, ids: torch.Tensor, mask: torch.Tensor | None, samples: Sequence[Any]) -> bool:
    """Whether the mask keeps an EOS, or the samples have more tokens than the batch's others."""
    is_eos = ids.numpy() == eos
    if mask is not None and np.count_nonzero(mask.numpy()[is_eos]):
        return True
    try:
        total = sum([len(sample[IDS]) for sample in samples])
    except (TypeError, LookupError):
        return True
    return bool(total != is_eos.size - np.count_nonzero(is_eos))


def _in_plain_batch(
    ids: torch.Tensor, labels: torch.Tensor, mask: Any, samples: Sequence[Any], eos: int
) -> MaskedEos | None:
    """A fast path: bare ids, a mask that keeps just them, and labels that lack only the EOS id."""
    tokens, real = ids.numpy(), mask.numpy() != 0
    is_eos = tokens == eos
    if ids.shape != labels.shape or (labels.numpy() != np.where(is_eos, IGNORE, tokens)).any():
        return None
    lengths = []
    for sample in samples:
        if type(sample) is not dict or sample.keys() - {MASK} != {IDS}:
            return None
        if type(sample[IDS]) is not list or type(own := sample.get(MASK, [])) is not list:
            return None
        lengths.append(len(sample[IDS]) - own.count(0))
    is_eos &= real
    if lengths != real.sum(1).tolist() or (is_eos[:, 1:] & is_eos[:, :-1]).any():
        return None
    is_eos[:, 0] = False
    is_eos[:, 1:] &= tokens[:, :-1] != eos
    found = torch.from_numpy(is_eos)
    return MaskedEos(eos, found, found[:0])


class Sample:
    """A sample's ids and masks before collation, to compare with the batch."""

    def __init__(self, sample: Any) -> None:
        self.fields = members(sample) or {IDS: sample}
        self.ids = self.vector(IDS)

    def vector(self, key: str) -> torch.Tensor | None:
        array = as_tensor(self.fields.get(key))
        return array.reshape(-1) if array is not None and array.ndim else None

    def beside_ids(self, key: str) -> torch.Tensor | None:
        array = self.vector(key)
        fits = array is not None and self.ids is not None and len(array) == len(self.ids)
        return array if fits else None

    def place_in(self, row: torch.Tensor, mask: torch.Tensor | None) -> tuple[slice, slice] | None:
        """Find the sample in a ``row`` of the batch. Return the matching slices of both."""
        if self.ids is None or not len(self.ids):
            return None
        size = min(len(self.ids), len(row))
        ends = [slice(0, size), slice(-size, None)]
        if mask is not None and mask[-1] and not mask[0]:
            ends.reverse()
        return next(
            ((at, part) for at in ends for part in ends if same(row[at], self.ids[part])),
            None,
        )

    def unwanted(self) -> torch.Tensor:
        """Return where the sample's labels, or one of its loss masks, exclude a token."""
        result = torch.zeros(
            0 if self.ids is None else len(self.ids), dtype=torch.bool, device="cpu"
        )
        for key in self.fields:
            is_mask = field_role(key) is Role.MASK and key not in (MASK, "special_tokens_mask")
            if (is_mask or key == LABELS) and (values := self.beside_ids(key)) is not None:
                marks_prompt = "prompt" in str(key)
                result |= (values == 0) ^ marks_prompt if is_mask else values == IGNORE
        return result


def _in_causal_labels(
    ids: torch.Tensor,
    trained: torch.Tensor,
    mask: torch.Tensor | None,
    starts: torch.Tensor,
    own: list[Sample],
    eos: int,
) -> MaskedEos:
    """Search labels that copy the ids. An EOS counts only if it follows a label token."""
    is_eos = ids == eos
    found = MaskedEos(eos, torch.zeros_like(is_eos), torch.zeros_like(is_eos))
    opens = is_eos & ~starts & pad(trained[:, :-1], (1, 0))
    if not opens.any():
        return found
    real, unwanted, confirmed, known = _positions(ids, mask, own)
    even = len({len(sample.ids) for sample in own if sample.ids is not None}) == 1

    runs = []
    goes_on = (is_eos & real & ~starts).tolist()
    for row, start in opens.nonzero().tolist():
        end = start
        while end < ids.shape[1] and goes_on[row][end]:
            end += 1
        if end > start:
            runs.append((row, start, end, not real[row, end:].any()))
    # Several EOS at the end of a sample that has no mask are padding that it came with.
    came_padded = {row for row, start, end, last in runs if last and end - start > 1}
    for row, start, end, last in runs:
        doubtful = row in came_padded or (even and came_padded)
        if last and (not known[row] or (doubtful and not confirmed[row])):
            found.unsure = True
        elif unwanted[row, start]:
            found.by_samples = True
        else:
            # A later one may begin the next prompt, or be padding under a mask of all ones.
            whole = (not even or not real.all()) if last else trained[row, end]
            found.labels[row, start : end if whole else start + 1] = True
    found.labels &= ~unwanted
    if mask is not None and found.labels.any():
        later = until_last(trained | found.labels)
        earlier = from_first(~is_eos) | confirmed[:, None]
        found.attention = is_eos & real & (mask == 0) & later & earlier
    return found


def _positions(
    ids: torch.Tensor, mask: torch.Tensor | None, own: list[Sample]
) -> tuple[torch.Tensor, ...]:
    """Return which tokens are real and which are excluded, both ``[B, S]``.

    Also, both ``[B]``: whether a mask confirms the real ones, and whether they are known at all.
    """
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    unwanted = torch.zeros_like(real)
    confirmed = torch.full((len(ids),), mask is not None, device="cpu")
    known = confirmed.clone()
    places = [
        s.place_in(ids[row], None if mask is None else mask[row]) for row, s in enumerate(own)
    ]
    appended = mask is not None and all(
        s.ids is not None and real[row].sum() == len(s.ids) + 1 for row, s in enumerate(own)
    )
    for row, (sample, place) in enumerate(zip(own, places, strict=True)):
        if place is not None:
            at, part = place
            unwanted[row, at] = sample.unwanted()[part]
            if not appended:  # If the collator adds the EOS, only its own mask knows of it.
                kept = sample.beside_ids(MASK)
                real[row] = False
                real[row, at] = True if kept is None else kept[part] != 0
                confirmed[row], known[row] = kept is not None, True
    return real, unwanted, confirmed, known


def _in_decoder_labels(labels: torch.Tensor, own: list[Sample], eos: int) -> MaskedEos:
    """Search an encoder-decoder's labels, by comparing them with the samples' own labels."""
    nowhere = torch.zeros_like(labels, dtype=torch.bool)
    found = MaskedEos(eos, nowhere, nowhere[:0])
    for row, sample in enumerate(own):
        own_labels = sample.vector(LABELS)
        if own_labels is None or not (own_labels == eos).any():
            continue
        end = int((own_labels == eos).nonzero()[0])
        if 0 < end < labels.shape[1] and same(labels[row, :end], own_labels[:end]):
            found.labels[row, end] = labels[row, end] == IGNORE
    return found
