"""Where chunk loops collect the gradients of a head's inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import ChunkProjector, LinearInputs, aligned_parts
from fixkit.fixes.loss.chunked.matmul import add_product, product
from fixkit.fixes.loss.chunked.positions import add_rows
from fixkit.fixes.loss.chunked.sizes import prefers_logits_grad, row_stride
from fixkit.fixes.loss.torch_utils import at_least_fp32

Grads = list[Tensor | None]
"""The gradients of hidden, weight and bias; None for one that requires none."""


class GradSums:
    """The gradients of a head's inputs, summed in fp32 over chunks and over losses."""

    def __init__(self, grads: Grads) -> None:
        self._grads = grads

    @staticmethod
    def zeros(linear: LinearInputs) -> GradSums:
        """Return sums of nothing yet."""
        dtype, device = at_least_fp32(linear.dtype), linear.device
        return GradSums(
            [
                None if tensor is None else torch.zeros(tensor.shape, dtype=dtype, device=device)
                for tensor in linear.differentiable
            ]
        )

    def add(self, projector: ChunkProjector, grad: Tensor) -> None:
        """Backpropagate ``grad``, the gradient of the logits that ``projector`` made last."""
        hidden, weight, bias = self._grads
        for columns in aligned_parts(grad):
            part, factor = grad[:, columns], projector.weight[columns]
            if hidden is not None:
                # On an accelerator, the transposed product's rows would not be aligned.
                rows = product(factor.T, part.T).T if grad.is_cpu else product(part, factor)
                add_rows(hidden, projector.positions, rows)
            if weight is not None:
                add_product(weight[columns], part.T, projector.inputs)
        if bias is not None:
            bias[: grad.shape[1]] += grad.sum(0, dtype=bias.dtype)

    def merge(self, other: GradSums) -> None:
        """Add the sums of another loss on the same head."""
        for grad, more in zip(self._grads, other.take(), strict=True):
            if grad is not None and more is not None:
                grad.add_(more)

    def scale(self, factor: Tensor) -> None:
        """Multiply what has been summed so far."""
        for grad in self._grads:
            if grad is not None:
                grad.mul_(factor.to(grad.device))

    def take(self) -> Grads:
        """Return the gradients, and keep no reference to them."""
        grads, self._grads = self._grads, []
        return grads


class LogitsGrad:
    """Stands in for ``GradSums`` on a short batch, where the logits' own gradient is smaller."""

    def __init__(self, linear: LinearInputs) -> None:
        self._linear = linear
        shape = linear.num_tokens, row_stride(linear.width, linear.device)
        self._grad = torch.zeros(shape, dtype=linear.dtype, device=linear.device)

    def add(self, projector: ChunkProjector, grad: Tensor) -> None:
        """Add ``grad``, the gradient of the logits that ``projector`` made last."""
        add_rows(self._grad[:, : grad.shape[1]], projector.positions, grad)

    def take(self) -> Grads:
        """Backpropagate all tokens at once."""
        grad = self._grad[:, : self._linear.width]
        hidden, weight, _ = self._linear.values()
        wanted = [tensor is not None for tensor in self._linear.differentiable]
        return [
            product(grad, weight.to(grad.dtype)) if wanted[0] else None,
            product(grad.T, hidden) if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        ]


Accumulator = GradSums | LogitsGrad


def keeps_logits_grad(linear: LinearInputs) -> bool:
    """Whether ``LogitsGrad`` takes less memory for this head than ``GradSums``."""
    return linear.trains_weight and prefers_logits_grad(linear.num_tokens, linear.weight_like)


def new_accumulator(linear: LinearInputs) -> Accumulator:
    """Return the smaller of the two kinds, at zero."""
    return LogitsGrad(linear) if keeps_logits_grad(linear) else GradSums.zeros(linear)
