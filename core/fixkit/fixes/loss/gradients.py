"""The gradients that the microbatches of a window add up to."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor


class Gradients:
    """Multiplies the sums, and notices if anything but a backward pass changes them.

    Args:
        parameters: Returns the tensors that are known to be trained.
        sharded: Whether FSDP manages them. It moves gradients about, and a leaf of its graph can
            share its gradient's memory with a parameter's.
    """

    def __init__(self, parameters: Callable[[], Iterable[Tensor]], sharded: bool = False) -> None:
        self._parameters, self._sharded = parameters, sharded
        self._others: list[weakref.ref[Tensor]] = []
        self._witness: tuple[Tensor, Tensor, int] | None = None

    def include(self, leaves: Iterable[Tensor]) -> None:
        """Add tensors that the loss trains, such as those of a second model."""
        if not self._sharded:
            known = {id(holder) for holder in self._holders()}
            self._others += [weakref.ref(leaf) for leaf in leaves if id(leaf) not in known]

    def multiply(self, factor: float) -> None:
        gradients = {id(p.grad): p.grad for p in self._holders() if p.grad is not None}
        with torch.no_grad():
            for gradient in gradients.values():
                gradient.mul_(factor)

    def remember(self) -> bool:
        """Note the state of one gradient. Return False if the backward pass has left none."""
        if self._sharded:
            return True
        for holder in self._holders():
            if holder.grad is not None:
                self._witness = holder, holder.grad, holder.grad._version
                return True
        return False

    def were_changed(self) -> bool:
        """Whether that gradient has since been cleared or written to. It is then forgotten."""
        witness, self._witness = self._witness, None
        if witness is None:
            return False
        holder, gradient, version = witness  # DDP may have moved it into a bucket.
        return holder.grad is None or gradient._version != version

    def forget(self) -> None:
        self._witness = None

    def _holders(self) -> Iterator[Tensor]:
        others = (other for ref in self._others if (other := ref()) is not None)
        return itertools.chain(self._parameters(), others)
