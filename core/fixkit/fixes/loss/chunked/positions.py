"""Selections of tokens. A range is kept as a slice, since indexing by one copies nothing."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fixkit.common.host_sync import to_device

Positions = slice | Tensor
"""Some tokens of a flattened batch: a range, or a tensor of their positions."""


def spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    """Cut a range into pieces of at most ``size``, and yield the ends of each."""
    return ((low, min(low + size, stop)) for low in range(start, stop, size))


def subset(positions: Positions | None, part: Positions) -> Positions:
    """Return ``positions[part]``, where None stands for all tokens in order."""
    if positions is None:
        return part
    if isinstance(positions, Tensor):
        return positions[part]
    if isinstance(part, Tensor):
        return part + int(positions.start)
    return slice(positions.start + part.start, positions.start + part.stop)


def add_rows(total: Tensor, positions: Positions, rows: Tensor) -> None:
    """``total[positions] += rows``, where a position may occur more than once."""
    if isinstance(positions, slice):
        total[positions].add_(rows)
    else:
        total.index_add_(0, positions, rows.to(total.dtype))


def length(positions: Positions) -> int:
    """Return how many positions there are."""
    return len(positions) if isinstance(positions, Tensor) else positions.stop - positions.start


def as_tensor(positions: Positions, device: torch.device) -> Tensor:
    """Spell out a range of positions."""
    if isinstance(positions, Tensor):
        return positions
    return torch.arange(positions.start, positions.stop, device=device)


def as_slice(positions: Tensor) -> Positions:
    """Return positions that are on the host as a range, if they are one."""
    start = int(positions[0]) if len(positions) else 0
    span = slice(start, start + len(positions))
    return span if torch.equal(positions, as_tensor(span, positions.device)) else positions


def on_device(positions: Positions, device: torch.device) -> Positions:
    """Move positions from the host, without a sync."""
    return positions if isinstance(positions, slice) else to_device(positions, device)
