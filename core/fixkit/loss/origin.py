"""Reads from autograd's graph whether a loss is nothing but a multiple of one cross-entropy."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Origin:
    """A loss that equals ``scale`` times the sum of a cross-entropy over its targets.

    Attributes:
        targets: How many there are, or with class weights, the sum of their weights.
    """

    targets: Tensor
    scale: Tensor


def origin_of(loss: Tensor) -> Origin | None:
    return None
