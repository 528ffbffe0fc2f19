"""The accumulated gradients of an update, and the leaves of the graph that they belong to."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


class AccumulatedGrads:
    """Rescales the gradients, and notices if anything but a backward pass changes them.

    Args:
        parameters: Returns the tensors that are known to be trained.
        sharded: Whether FSDP manages them. It moves gradients about, and a leaf of its graph can
            share its gradient's memory with a parameter's.
    """

    def __init__(self, parameters: Callable[[], Iterable[Tensor]], sharded: bool = False) -> None:
        self._parameters, self._sharded = parameters, sharded
        self._other_leaves: list[weakref.ref[Tensor]] = []
        self._remembered: list[tuple[Tensor, int, int]] = []

    def device(self) -> torch.device | None:
        """Return the device of the first parameter."""
        return next((parameter.device for parameter in self._parameters()), None)

    def include(self, leaves: Iterable[Tensor]) -> None:
        """Add tensors that the loss trains, such as those of a second model."""
        if not self._sharded:
            known = {id(leaf) for leaf in self._leaves()}
            self._other_leaves += [weakref.ref(leaf) for leaf in leaves if id(leaf) not in known]

    def multiply(self, factor: float) -> None:
        """Multiply each gradient in place, once."""
        gradients = {id(p.grad): p.grad for p in self._leaves() if p.grad is not None}
        with torch.no_grad():
            for gradient in gradients.values():
                gradient.mul_(factor)

    def are_clear(self) -> bool:
        """Whether every gradient is None or, at the cost of a host sync, zero."""
        gradients = [p.grad for p in self._leaves() if p.grad is not None]
        found = [(g.coalesce().values() if g.is_sparse else g).any() for g in gradients]
        return not (found and torch.stack([one.to(found[0].device) for one in found]).any())

    def versions(self) -> list[tuple[int, int]] | None:
        """Return what changes when a backward pass reaches any gradient. None under FSDP."""
        gradients = (leaf.grad for leaf in self._leaves())
        return (
            None if self._sharded else [(g._cdata, g._version) for g in gradients if g is not None]
        )

    def remember(self) -> bool:
        """Note each gradient's version, but keep none alive. False if there is no gradient."""
        if self._sharded:
            return True
        self._remembered = [
            (leaf, gradient._cdata, gradient._version)
            for leaf in self._leaves()
            if (gradient := leaf.grad) is not None
        ]
        return bool(self._remembered)

    def were_changed(self) -> bool:
        """Whether a gradient has since been cleared or written to. They are then forgotten."""
        remembered, self._remembered = self._remembered, []
        # Another tensor in its place is no change: DDP moves gradients into its buckets.
        return any(
            (gradient := leaf.grad) is None
            or (gradient._cdata == identity and gradient._version != version)
            for leaf, identity, version in remembered
        )

    def forget(self) -> None:
        """Drop what was remembered."""
        self._remembered = []

    def _leaves(self) -> Iterator[Tensor]:
        others = (other for ref in self._other_leaves if (other := ref()) is not None)
        return itertools.chain(self._parameters(), others)


class ScaleGradient(torch.autograd.Function):
    """Scales a loss's gradient and keeps its value. The NaN mean of no tokens becomes 0."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return loss.clone() if weight else torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output * ctx.weight, None


@dataclass
class GraphInfo:
    """What a backward pass will reach. A reentrant checkpoint hides what is inside it.

    Attributes:
        leaves: The tensors that get a gradient.
        has_aux_loss: Whether a layer injects an auxiliary loss into the backward pass, as the
            routers of some mixtures of experts do. Its gradient ignores the main loss's scale.
    """

    leaves: list[Tensor] = field(default_factory=list)
    has_aux_loss: bool = False


def inspect_graph(loss: Tensor) -> GraphInfo:
    """Visit each node of the loss's autograd graph once. Call it before the backward pass."""
    found = GraphInfo()
    stack: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while stack:
        node = stack.pop()
        if _is_leaf(node):
            found.leaves.append(node.variable)
        elif isinstance(node, BackwardCFunction) and _consumes_a_scalar(node):
            found.has_aux_loss = True
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                stack.append(following)
    return found


def _is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _consumes_a_scalar(node: Any) -> bool:
    """Whether a function takes a computed scalar and returns none."""
    return not any(_scalar_outputs(node)) and any(
        any(_scalar_outputs(source)[output : output + 1])
        for source, output in node.next_functions
        if source is not None and not _is_leaf(source)
    )


def _scalar_outputs(node: Any) -> list[bool]:
    """Return whether each output of a node is a scalar."""
    outputs = getattr(node, "_input_metadata", ())
    return [not output.is_nested_tensor and not output.shape for output in outputs]
