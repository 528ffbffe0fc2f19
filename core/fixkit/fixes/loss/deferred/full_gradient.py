"""The gradient of the logits themselves, for a hook, ``autograd.grad`` or a second derivative.

The logits and that gradient exist in full. The loss's own temporaries exist for a slice of tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.backward import is_batched
from fixkit.fixes.loss.chunked.positions import Positions, spans, subset
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.deferred.expression import Node, TokenFunction
from fixkit.fixes.loss.deferred.placeholder import Placeholder, materialize


@dataclass
class FullGradient:
    """The ``FullLogitsBackward`` of a function of deferred logits."""

    logits: Placeholder
    node: Node
    function: TokenFunction
    kept: Tensor | None

    def is_needed(self) -> bool:
        """Whether anything wants the gradient of the logits, or of what they were made from."""
        return any(node.grad_is_observed for node in self.node.walk(requiring_grad=True))

    def gradient(self, grad_output: Tensor) -> Tensor:
        """Return the gradient of ``logits``, given that of each token's result."""
        with torch.enable_grad():
            values = materialize(self.logits, "a gradient of the logits, or of a gradient,")
            matrix = values.reshape(-1, values.shape[-1])
        loss = _TokenLoss(self.function, self.kept)
        if is_batched(grad_output):
            return loss.at_once(matrix, grad_output, torch.is_grad_enabled()).view(values.shape)
        grad: Tensor = _GradientInSlices.apply(loss, matrix, grad_output)  # type: ignore[no-untyped-call]
        return grad.view(values.shape)


@dataclass
class _TokenLoss:
    """``function`` on the tokens ``kept`` of ``[tokens, width]`` values."""

    function: TokenFunction
    kept: Tensor | None

    def slices(self, values: Tensor) -> Iterator[Positions]:
        """Yield the kept tokens, a few at a time."""
        count = len(values if self.kept is None else self.kept)
        for span in spans(0, count, slice_rows(values.shape[1], values.device)):
            yield subset(self.kept, slice(*span))

    def at_once(self, values: Tensor, grad_output: Tensor, create_graph: bool) -> Tensor:
        """Return the gradient of ``values``, in a way that any transform of autograd supports."""
        positions = slice(None) if self.kept is None else self.kept
        with torch.enable_grad():
            result = self.function(values[positions], positions)[0]
            grad_output = grad_output[positions].to(result.dtype)
        return torch.autograd.grad(result, values, grad_output, create_graph=create_graph)[0]

    def of_slice(self, part: Tensor, grad: Tensor, positions: Positions) -> Tensor:
        """Return the gradient of the leaf ``part``; with a graph if ``grad`` requires one."""
        with torch.enable_grad():
            result = self.function(part, positions)[0]
            cast = grad.to(result.dtype)
        return torch.autograd.grad(result, part, cast, create_graph=grad.requires_grad)[0]


class _GradientInSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: _TokenLoss, values: Tensor, grad_output: Tensor) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(values, grad_output)
        grad = torch.zeros_like(values)
        for positions in loss.slices(values):
            part = _leaf(values[positions])
            grad[positions] = loss.of_slice(part, grad_output.detach()[positions], positions)
        return grad

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Any:
        loss, saved = ctx.loss, ctx.saved_tensors
        if (create_graph := torch.is_grad_enabled()) or is_batched(outer):
            with torch.enable_grad():
                # Aliases, since ``grad_output`` may itself depend on the values.
                inputs = [t.view_as(t) if t.requires_grad else _leaf(t) for t in saved]
            grad = loss.at_once(*inputs, True)
            found = torch.autograd.grad(
                grad, inputs, outer, create_graph=create_graph, allow_unused=True
            )
            return None, *found
        grads = [tensor.new_zeros(tensor.shape) for tensor in saved]
        for positions in loss.slices(saved[0]):
            parts = [_leaf(tensor[positions]) for tensor in saved]
            grad = loss.of_slice(*parts, positions)
            found = torch.autograd.grad(grad, parts, outer[positions], materialize_grads=True)
            for total, part in zip(grads, found, strict=True):
                total[positions] = part
        return None, *grads


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
