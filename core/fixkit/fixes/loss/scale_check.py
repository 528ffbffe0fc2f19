"""Checks that the trainer gives each microbatch the loss scale that its adapter has stated."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fixkit.common.host_sync import to_host


class LossScaleCheck:
    """Finds a trainer that weights microbatches itself, after its adapter has seen the loss.

    The gradient that reaches a loss is its loss scale, times a gradient scaler's factor, which is
    constant within an update. So two microbatches with different numbers of label tokens settle the
    matter, at the cost of one host sync in a run.

    Attributes:
        has_failed: Whether their loss scales were not in the stated proportion.
    """

    def __init__(self) -> None:
        self.has_failed = self._is_settled = False
        self._first: tuple[Tensor, float, float] | None = None

    def reset(self) -> None:
        """An update starts."""
        self._first = None

    def watch(self, loss: Tensor, share: float, tokens: float, undo: float) -> None:
        """Check the backward pass of ``loss``. If it fails, multiply its gradient by ``undo``."""

        def check(gradient: Tensor) -> Tensor | None:
            self._compare(gradient.detach(), share, tokens)
            return gradient * undo if self.has_failed else None

        if not self._is_settled and loss.requires_grad:
            loss.register_hook(check)

    def _compare(self, gradient: Tensor, share: float, tokens: float) -> None:
        first, first_share, first_tokens = self._first = self._first or (gradient, share, tokens)
        rounding = max(1e-4, 4 * torch.finfo(gradient.dtype).eps)
        if math.isclose(tokens, first_tokens, rel_tol=2 * rounding):
            return
        one, other = map(float, to_host(first, gradient))
        if math.isfinite(one + other):  # An fp16 loss can overflow until the scaler backs off.
            self._is_settled = True
            self.has_failed = not math.isclose(one / first_share, other / share, rel_tol=rounding)
