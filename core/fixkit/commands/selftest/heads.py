"""The inputs of a loss: Llama-3-8B's head, at the largest scale that suits the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fixkit.commands.selftest.devices import free_bytes, seconds
from fixkit.commands.selftest.results import FP32_LIMIT, Tensors
from fixkit.report.report import Report
from fixkit.session import apply

SAMPLES = 4
LOSS_SCALE = 3000.0
"""Multiplies each loss, as a gradient scaler does. Without it fp16 gradients underflow."""

_HIDDEN, _VOCABULARY = 4096, 128_256
_DIVISORS = (64, 32, 16, 8, 4, 2, 1)
# As peaked as a model's. With flat logits, the softmax is a negligible part of the gradient.
_LOGIT_STD = 3.0


@dataclass(frozen=True)
class Shape:
    """The sizes of a head and its batch."""

    tokens: int
    hidden: int
    vocabulary: int

    @staticmethod
    def of_llama(tokens: int, divisor: int) -> Shape:
        """Return Llama-3-8B's, with every size divided by ``divisor``."""
        return Shape(tokens // divisor, _HIDDEN // divisor, _VOCABULARY // divisor)

    def __str__(self) -> str:
        divisor = _HIDDEN // self.hidden
        scale = "full size" if divisor == 1 else f"1/{divisor} scale"
        sizes = f"hidden {self.hidden:,}, vocabulary {self.vocabulary:,}, {self.tokens:,} tokens"
        return f"Llama-3-8B's head at {scale}: {sizes}"


@dataclass(frozen=True)
class Inputs:
    """A head and what it is given.

    Attributes:
        hidden: ``[SAMPLES, T, H]``, a leaf that takes a gradient.
        labels: ``[SAMPLES, T]``.
    """

    hidden: Tensor
    head: nn.Linear
    labels: Tensor

    @staticmethod
    def random(
        shape: Shape, device: torch.device, dtype: torch.dtype, *, bias: bool = False
    ) -> Inputs:
        """Draw them on the device, from torch's global generator."""
        tokens = (SAMPLES, shape.tokens // SAMPLES)
        hidden = torch.randn(*tokens, shape.hidden, device=device, dtype=dtype)
        weight = torch.randn(shape.vocabulary, shape.hidden, device=device, dtype=dtype)
        weight *= _LOGIT_STD / math.sqrt(shape.hidden)
        offsets = torch.randn(shape.vocabulary, device=device, dtype=dtype)
        head = _linear(nn.Parameter(weight), nn.Parameter(offsets) if bias else None)
        labels = torch.randint(shape.vocabulary, tokens).to(device)
        return Inputs(hidden.requires_grad_(), head, labels)

    def in_fp32(self) -> Inputs:
        """Return the same values as new fp32 leaves."""

        def leaf(tensor: Tensor) -> nn.Parameter:
            return nn.Parameter(tensor.detach().float(), tensor.requires_grad)

        bias = None if self.head.bias is None else leaf(self.head.bias)
        return Inputs(leaf(self.hidden), _linear(leaf(self.head.weight), bias), self.labels)

    def with_fixkit(self, chunk_tokens: int | None = None) -> tuple[Inputs, Report]:
        """Return the same tensors under a new head that defers its logits, and its report."""
        head = _linear(self.head.weight, self.head.bias)
        loss = {"head": "", "chunk_tokens": chunk_tokens}
        report = apply(head, {"loss": loss, "precision": False, "report": False})
        return Inputs(self.hidden, head, self.labels), report

    def take_gradients(self) -> dict[str, Tensor | None]:
        """Return the gradients, and take them off their tensors."""
        found = {}
        for name, leaf in [("hidden", self.hidden), *self.head.named_parameters()]:
            if leaf.requires_grad:
                found[f"gradient of {name}"], leaf.grad = leaf.grad, None
        return found


def largest_shape(
    tokens: int,
    device: torch.device,
    *,
    least_divisor: int,
    most_seconds: Mapping[torch.dtype, float],
    bytes_needed: Callable[[Shape], int],
) -> Shape:
    """Return the largest scale that fits in memory, and whose bare matmuls are quick enough.

    It doubles the sizes from the smallest, so a device that is slow in a dtype never meets a
    large matmul.
    """
    room = 0.9 * free_bytes(device)
    shapes = [Shape.of_llama(tokens, each) for each in _DIVISORS if each >= least_divisor]
    shape = shapes[0]
    for larger in shapes[1:]:
        if bytes_needed(larger) > room:
            break
        for dtype, most in most_seconds.items():
            x = Inputs.random(shape, device, dtype)
            if 8 * min(matmul_seconds(x) for _ in range(3)) > most:
                return shape
        shape = larger
    return shape


@torch.no_grad()
def matmul_seconds(x: Inputs) -> float:
    """Time the three matmuls that any loss needs, whole, into memory that is already there."""
    hidden, weight = x.hidden.flatten(0, 1), x.head.weight
    logits = hidden.new_zeros(len(hidden), len(weight))
    grad_hidden, grad_weight = torch.zeros_like(hidden), torch.zeros_like(weight)

    def matmuls() -> None:
        torch.mm(hidden, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_hidden)
        torch.mm(logits.T, hidden, out=grad_weight)

    return seconds(matmuls, hidden.device)


def error_limits(
    expected: Tensors, plain: dict[str, float], dtype: torch.dtype
) -> dict[str, float]:
    """Allow each tensor twice the error that plain torch has in the same dtype.

    The floor is for a scalar, whose rounding errors may cancel. Where plain torch gave no finite
    result, or did not run, the limit comes from the dtype alone.
    """
    eps = torch.finfo(dtype).eps
    errors = {name: plain.get(name, math.inf) for name in expected}
    return {
        name: max(FP32_LIMIT, eps / 8, 2 * (error if math.isfinite(error) else eps))
        for name, error in errors.items()
    }


def _linear(weight: nn.Parameter | Tensor, bias: nn.Parameter | Tensor | None) -> nn.Linear:
    head = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    for name, parameter in (("weight", weight), ("bias", bias)):
        setattr(head, name, parameter)
    return head
