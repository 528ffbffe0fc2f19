"""The inputs that tell a model where each sample of a packed row starts."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from fixkit.fixes.collate.names import MASK, POSITIONS
from fixkit.fixes.collate.packing.rows import Groups, Rows, group

CACHE = "use_cache"


class Way(Enum):
    POSITIONS = auto()  # No mask and no cache: the model finds where the positions start again.
    ADDITIVE = auto()  # A mask [R, 1, W, W] that is added to the attention scores.
    PAIRS = auto()  # A mask [R, W, W] of ones and zeros, as older encoders take.


@dataclass(frozen=True)
class Isolation:
    """How one model keeps samples apart.

    Attributes:
        way: What it is given.
        first_position: The position id of a sample's first token.
        looks_ahead: Whether a token attends to later ones.
        dtype: The dtype of an additive mask.
        caches: Whether ``forward`` takes ``use_cache``.
        widest: The most tokens that a shared row may have.
        window: The span of its sliding attention, which a mask of ours would replace.
        one_row: Whether its attention kernel wants all samples in one row.
    """

    way: Way
    first_position: int = 0
    looks_ahead: bool = False
    dtype: torch.dtype = torch.float32
    caches: bool = True
    widest: int | None = None
    window: int | None = None
    one_row: bool = False

    def outruns_window(self, real: torch.Tensor) -> bool:
        """Whether a sample is so long that a mask of ours would let it see too far."""
        masked = self.way is not Way.POSITIONS
        return masked and self.window is not None and int(real.sum(1).max()) > self.window

    def group(self, real: torch.Tensor) -> Groups:
        """Return the samples of each row, for a batch with tokens where ``real`` is true."""
        return group(real.sum(1).tolist(), self.widest, one_row=self.one_row)

    def inputs(self, rows: Rows) -> dict[str, Any]:
        """Return the model's arguments for ``rows``, other than their tokens."""
        inputs: dict[str, Any] = {POSITIONS: rows.positions + self.first_position}
        if self.way is Way.POSITIONS:
            return {**inputs, CACHE: False} if self.caches else inputs
        # Padding attends to padding: a query with no key at all would give NaN.
        visible = rows.samples[:, :, None] == rows.samples[:, None, :]
        visible = visible if self.looks_ahead else visible.tril_()
        if self.way is Way.PAIRS:
            return {**inputs, MASK: visible.to(torch.uint8)}
        scores = torch.zeros_like(visible, dtype=self.dtype)
        return {**inputs, MASK: scores.masked_fill_(~visible, torch.finfo(self.dtype).min)[:, None]}
