"""Surveys the whole graph under a loss for what matters when its gradients are rescaled."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction


@dataclass
class Survey:
    """What a backward pass will reach. A reentrant checkpoint hides what is inside it.

    Attributes:
        leaves: The tensors that get a gradient.
        has_side_loss: Whether a layer slips a loss of its own into the backward pass, as the
            routers of some mixtures of experts do. Its gradient ignores the loss's weight.
    """

    leaves: list[Tensor] = field(default_factory=list)
    has_side_loss: bool = False


def survey(loss: Tensor) -> Survey:
    """Visit each node once. Call it before the backward pass."""
    found = Survey()
    waiting: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while waiting:
        node = waiting.pop()
        if _is_leaf(node):
            found.leaves.append(node.variable)
        elif isinstance(node, BackwardCFunction) and _swallows_a_scalar(node):
            found.has_side_loss = True
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                waiting.append(following)
    return found


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _swallows_a_scalar(node: Any) -> bool:
    """Whether a function takes a computed scalar and returns none."""
    return not any(_scalars(node)) and any(
        any(_scalars(source)[output : output + 1])
        for source, output in node.next_functions
        if source is not None and not _is_leaf(source)
    )


def _scalars(node: Any) -> list[bool]:
    """Return whether each output of a node is a scalar."""
    outputs = getattr(node, "_input_metadata", ())
    return [not output.is_nested_tensor and not output.shape for output in outputs]
