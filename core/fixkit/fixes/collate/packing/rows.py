"""Decides which samples share a row, and moves values between padded rows and packed ones."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

Groups = list[list[int]]

_ATTENTION = 4096
"""The width of a row at which its attention costs about as much as the rest of a model."""


def group(lengths: Sequence[int], widest: int | None, *, one_row: bool = False) -> Groups:
    """Return the samples of each row, so that the rows cost least to run.

    Args:
        lengths: The tokens of each sample.
        widest: The most tokens that a shared row may have.
        one_row: Whether attention costs nothing between samples, so that one row is best.
    """
    order = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    longest = lengths[order[0]]
    if one_row:
        return [sorted(order)]
    alone = [[sample] for sample in range(len(lengths))]
    widest = min(widest or 2 * longest, 2 * longest)
    if longest > widest:
        return alone
    widths = sorted({longest + (widest - longest) * step // 16 for step in range(17)})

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


class Rows:
    """The places of the tokens of a padded batch, ``[B, S]``, in packed rows, ``[R, W]``.

    Attributes:
        groups: The samples of each row.
        real: Where the padded batch has tokens, ``[B, S]``.
        samples: The number of each token's sample, from 1, and 0 for padding, ``[R, W]``.
        positions: Each token's place in its sample, from 0, ``[R, W]``.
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
            return flat.view(len(groups), width).to(device)

        self.groups = groups
        self.real, self._slots = real.to(device), slots.to(device)
        self.samples, self.positions = spread(samples + 1), spread(steps[real])
        self._sources = spread(samples * real.shape[1] + columns)

    def pack(self, padded: torch.Tensor, fill: float | None = None) -> torch.Tensor:
        """Return ``[R, W, ...]`` for ``[B, S, ...]``. Without a fill, padding repeats a value."""
        packed = _picked(padded, self._sources)
        if fill is not None:
            packed[self.samples.to(packed.device) == 0] = fill
        return packed

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """Return ``[B, S, ...]`` for ``[R, W, ...]``. Padding repeats a value."""
        return _picked(packed, self._slots)


def _picked(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    flat = values.flatten(0, 1).index_select(0, places.flatten().to(values.device))
    return flat.view(*places.shape, *values.shape[2:])
