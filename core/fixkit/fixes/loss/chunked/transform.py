"""Scale and soft cap: what models do to their logits before the softmax."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import wide


@dataclass(frozen=True)
class Transform:
    """``inner * x``, or with a cap, ``cap * tanh(inner * x)``."""

    inner: float = 1.0
    cap: float | None = None

    @staticmethod
    def of(scale: float, softcap: float | None) -> Transform:
        """Scale first, then squash into ``(-softcap, softcap)``."""
        return Transform(scale) if softcap is None else Transform(scale / softcap, softcap)

    def times(self, factor: float) -> Transform:
        """Return this transform followed by a multiplication."""
        if self.cap is None:
            return Transform(self.inner * factor)
        return Transform(self.inner, self.cap * factor)

    def apply(self, logits: Tensor, *, slope: bool) -> tuple[Tensor, Tensor | None]:
        """Transform in fp32, in place if the logits are that wide.

        Returns:
            The values and, if asked for and there is a cap, their derivative over ``gain``.
        """
        values = logits.to(wide(logits.dtype))
        if self.inner != 1.0:
            values.mul_(self.inner)
        if self.cap is None:
            return values, None
        values.tanh_()
        bend = values.square().neg_().add_(1) if slope else None
        return values.mul_(self.cap), bend

    def is_in_place(self, dtype: torch.dtype) -> bool:
        """Whether ``apply`` needs no memory for logits of this dtype."""
        return self.cap is None and dtype == wide(dtype)

    @property
    def gain(self) -> float:
        """The derivative at zero."""
        return self.inner * (1.0 if self.cap is None else self.cap)


def store_gradient(logits: Tensor, grad: Tensor, bend: Tensor | None) -> None:
    """Finish a gradient that was worked out on ``Transform.apply``'s values, in ``logits``."""
    if bend is not None:
        grad.mul_(bend)
    if grad is not logits:
        logits.copy_(grad)
