"""Scale and soft cap: what models do to their logits before the softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.torch_utils import at_least_fp32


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

    def apply(self, logits: Tensor, *, with_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Transform in fp32, in place if the logits are that wide.

        Returns:
            The values and, if asked for and there is a cap, the derivative of the tanh.
        """
        values = logits.to(at_least_fp32(logits.dtype))
        if self.inner != 1.0:
            values.mul_(self.inner)
        if self.cap is None:
            return values, None
        values.tanh_()
        tanh_grad = values.square().neg_().add_(1) if with_grad else None
        return values.mul_(self.cap), tanh_grad

    def is_in_place(self, dtype: torch.dtype) -> bool:
        """Whether ``apply`` needs no memory for logits of this dtype."""
        return self.cap is None and dtype == at_least_fp32(dtype)

    @property
    def gain(self) -> float:
        """The derivative at zero."""
        return self.inner * (1.0 if self.cap is None else self.cap)


def exp_(values: Tensor) -> Tensor:
    """``values.exp_()``. On a CPU that calls MKL, which can take three times as long as this."""
    return values.mul_(math.log2(math.e)).exp2_() if values.is_cpu else values.exp_()


def store_gradient(logits: Tensor, grad: Tensor, tanh_grad: Tensor | None) -> None:
    """Backpropagate ``grad`` through the tanh, if any, and write it over ``logits``."""
    if tanh_grad is not None:
        grad.mul_(tanh_grad)
    if grad is not logits:
        logits.copy_(grad)
