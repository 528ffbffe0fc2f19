"""Bin packing of samples into rows, and the position ids and masks that keep them apart."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import pad

from fixkit.common.host_sync import to_device
from fixkit.fixes.collate.fields import MASK, POSITIONS
from fixkit.fixes.collate.pickle_compat import RenamedAttributes

Groups = list[list[int]]

_ATTENTION = 4096
"""The width of a row at which its attention costs about as much as the rest of a model."""

CACHE = "use_cache"


def bin_pack(lengths: Sequence[int], max_width: int | None, *, one_row: bool = False) -> Groups:
    """Return the samples of each row, so that the rows cost least to run.

    Args:
        lengths: The length of each sample.
        max_width: The most tokens that a packed row may have.
        one_row: Whether attention costs nothing between samples, so that one row is best.
    """
    order = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    longest = lengths[order[0]]
    if one_row:
        return [sorted(order)]
    alone = [[sample] for sample in range(len(lengths))]
    max_width = min(max_width or 2 * longest, 2 * longest)
    if longest > max_width:
        return alone
    widths = sorted({longest + (max_width - longest) * step // 16 for step in range(17)})

    def cost(groups: Groups) -> int:
        width = max(sum(lengths[sample] for sample in row) for row in groups)
        return len(groups) * width * (_ATTENTION + width)

    return min([alone, *(_best_fit(order, lengths, width) for width in widths)], key=cost)


def _best_fit(order: list[int], lengths: Sequence[int], width: int) -> Groups:
    groups: Groups = []
    room: list[tuple[int, int]] = []
    for sample in order:
        if (at := bisect_left(room, (lengths[sample], 0))) < len(room):
            free, row = room.pop(at)
        else:
            free, row = width, len(groups)
            groups.append([])
        groups[row].append(sample)
        insort(room, (free - lengths[sample], row))
    return sorted(map(sorted, groups))


def has_gaps(real: torch.Tensor) -> torch.Tensor:
    """Return which rows of ``real``, ``[B, S]``, have padding between their tokens."""
    starts = real & ~pad(real[:, :-1], (1, 0))
    return starts.sum(1) > 1


class PackedRows:
    """Maps the tokens of a padded batch, ``[B, S]``, to packed rows, ``[R, W]``, and back.

    Attributes:
        groups: The samples of each row.
        lengths: The length of each sample.
        real: Where the padded batch has tokens, ``[B, S]``.
        samples: The number of each token's sample, from 1, and 0 for padding, ``[R, W]``.
        positions: Each token's position in its sample, from 0, ``[R, W]``.
    """

    def __init__(self, real: torch.Tensor, groups: Groups, device: Any = "cpu") -> None:
        lengths = real.sum(1).tolist()
        width = max(sum(lengths[sample] for sample in row) for row in groups)
        starts = [0] * len(lengths)
        for row, members in enumerate(groups):
            start = row * width
            for sample in members:
                starts[sample], start = start, start + lengths[sample]
        steps = real.cumsum(1) - 1
        slots = (real.new_tensor(starts, dtype=torch.long)[:, None] + steps) * real
        samples, columns = real.nonzero().unbind(1)

        def spread(values: torch.Tensor) -> torch.Tensor:
            flat = values.new_zeros(len(groups) * width).index_put_((slots[real],), values)
            return to_device(flat.view(len(groups), width), device)

        self.groups, self.lengths = groups, lengths
        self.real, self._slots = to_device(real, device), to_device(slots, device)
        self.samples, self.positions = spread(samples + 1), spread(steps[real])
        self._sources = spread(samples * real.shape[1] + columns)

    def pack(self, padded: torch.Tensor, fill: float | None = None) -> torch.Tensor:
        """Return ``[R, W, ...]`` for ``[B, S, ...]``. Without a fill, padding repeats a value."""
        packed = _picked(padded, self._sources)
        if fill is not None:
            packed[to_device(self.samples, packed.device) == 0] = fill
        return packed

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """Return ``[B, S, ...]`` for ``[R, W, ...]``. Padding repeats a value."""
        return _picked(packed, self._slots)


def _picked(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    flat = values.flatten(0, 1).index_select(0, to_device(places.flatten(), values.device))
    return flat.view(*places.shape, *values.shape[2:])


class PackingMethod(Enum):
    """The input that keeps a model's packed samples apart."""

    POSITIONS = auto()  # No mask and no cache: the model sees where position ids restart.
    ADDITIVE = auto()  # A mask [R, 1, W, W] that is added to the attention scores.
    PAIRS = auto()  # A mask [R, W, W] of ones and zeros, as older encoders take.


@dataclass(frozen=True)
class Isolation(RenamedAttributes):
    """How one model keeps samples apart.

    Attributes:
        method: The input that it needs.
        first_position: The position id of a sample's first token.
        bidirectional: Whether a token attends to later ones.
        dtype: The dtype of an additive mask.
        caches: Whether ``forward`` takes ``use_cache``.
        max_width: The most tokens that a packed row may have.
        sliding_window: The size of its sliding attention window, which our mask would override.
        one_row: Whether its attention kernel wants all samples in one row.
        takes_boundaries: Whether it hands ``cu_seq_lens_q`` and the like to FlashAttention.
    """

    method: PackingMethod
    first_position: int = 0
    bidirectional: bool = False
    dtype: torch.dtype = torch.float32
    caches: bool = True
    max_width: int | None = None
    sliding_window: int | None = None
    one_row: bool = False
    takes_boundaries: bool = False

    def exceeds_sliding_window(self, real: torch.Tensor) -> bool:
        """Whether a sample is longer than the sliding window, which our mask would not enforce."""
        masked = self.method is not PackingMethod.POSITIONS
        return (
            masked
            and self.sliding_window is not None
            and int(real.sum(1).max()) > self.sliding_window
        )

    def group(self, real: torch.Tensor) -> Groups:
        """Return the samples of each row, for a batch with tokens where ``real`` is true."""
        return bin_pack(real.sum(1).tolist(), self.max_width, one_row=self.one_row)

    def inputs(self, rows: PackedRows) -> dict[str, Any]:
        """Return the model's arguments for ``rows``, other than their tokens."""
        inputs: dict[str, Any] = {POSITIONS: rows.positions + self.first_position}
        if self.takes_boundaries:
            inputs.update(_flash_attention_boundaries(rows))
        if self.method is PackingMethod.POSITIONS:
            return {**inputs, CACHE: False} if self.caches else inputs
        # Padding attends to padding: a query with no key at all would give NaN.
        visible = rows.samples[:, :, None] == rows.samples[:, None, :]
        visible = visible if self.bidirectional else visible.tril_()
        if self.method is PackingMethod.PAIRS:
            return {**inputs, MASK: visible.to(torch.uint8)}
        scores = torch.zeros_like(visible, dtype=self.dtype)
        return {**inputs, MASK: scores.masked_fill_(~visible, torch.finfo(self.dtype).min)[:, None]}


def _flash_attention_boundaries(rows: PackedRows) -> dict[str, Any]:
    """Without these, transformers finds them from the position ids, with syncs in every layer."""
    (samples,) = rows.groups
    lengths = [rows.lengths[sample] for sample in samples]
    ends = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    ends = to_device(ends, rows.samples.device)
    return {
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }
