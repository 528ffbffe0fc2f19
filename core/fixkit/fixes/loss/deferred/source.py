"""The head's inputs as they were when it ran, kept safe from later updates of its weights."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fixkit.fixes.loss.chunked.linear import Linear
from fixkit.fixes.loss.deferred.witness import Witness
from fixkit.fixes.loss.functional import uncompiled
from fixkit.fixes.loss.job import without_autocast

_exposed: weakref.WeakSet[Source] = weakref.WeakSet()
"""The sources that are still in use and still read the model's own weights."""

_optimized = WeakIdKeyDictionary()
"""The weights whose updates are known to come from a ``torch.optim`` optimizer."""


class Source(Linear):
    """One call of a head, whose logits may be read at any later time.

    The weights are not copied unless the source is still alive when they are about to change.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: int, witness: Witness
    ) -> None:
        super().__init__(hidden, weight, bias, hidden.dtype)
        self.chunk = chunk
        self.witness = witness
        self.parameters = [weight] if bias is None else [weight, bias]
        self.learns = any(target is not None for target in self.targets[1:])
        self._sample: Tensor | None = self._present_sample()
        _watch_optimizers()
        _exposed.add(self)

    def protect(self, copies: dict[Any, Tensor]) -> None:
        """Move to copies of the weights. Sources of the same weights share them via ``copies``."""
        _exposed.discard(self)
        if not self._intact():
            return  # Too late; ``values`` will say so if the logits are ever read.

        def copy(tensor: Tensor) -> Tensor:
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), self.dtype)
            if key not in copies:
                copies[key] = tensor.to(self.dtype, copy=True)
            return copies[key]

        hidden, weight, bias = self._values
        self._hold(hidden, copy(weight), None if bias is None else copy(bias))
        self._sample = None

    def _intact(self) -> bool:
        # Fused optimizers and writes through ``.data`` leave the version counter as it was.
        if self._sample is not None and (
            self._values[1].untyped_storage().size() == 0
            or not torch.equal(self._sample, self._present_sample())
        ):
            return False
        return super()._intact()

    def _present_sample(self) -> Tensor:
        """Return one entry of every row of the weight, and the bias."""
        _, weight, bias = self._values
        parts = [weight[:, 0]] if bias is None else [weight[:, 0], bias]
        with without_autocast(self.device):
            return torch.cat(parts).nan_to_num()


def protect_readers_of(parameters: Iterable[Tensor]) -> None:
    """Call before changing ``parameters`` in place."""
    if _exposed:
        changing = {id(parameter) for parameter in parameters}
        _protect(lambda source: any(id(p) in changing for p in source.parameters))


def protect_after_backward(parameters: list[Tensor]) -> None:
    """Call during a backward pass: an update written by hand gives no other warning."""
    unwatched = [p for p in parameters if p.requires_grad and p not in _optimized]
    if unwatched:
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: protect_readers_of(unwatched))


def _protect(chosen: Callable[[Source], bool]) -> None:
    copies: dict[Any, Tensor] = {}
    # The list keeps every source's old tensors alive, so no address in ``copies`` is reused.
    for source, _ in [(source, source._values) for source in _exposed if chosen(source)]:
        source.protect(copies)


@uncompiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    _protect_from(optimizer)
    # Lightning and Composer run the forward pass inside step(), as its closure.
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return None
    protected = functools.partial(_then_protect, closure, optimizer)
    if "closure" in kwargs:
        return args, {**kwargs, "closure": protected}
    return (args[0], protected, *args[2:]), kwargs


def _then_protect(
    closure: Any, optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return closure(*args, **kwargs)
    finally:
        _protect_from(optimizer)


@uncompiled
def _protect_from(optimizer: torch.optim.Optimizer) -> None:
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if optimizer not in _optimized:
        for item in (optimizer, *held):
            _optimized[item] = True
    protect_readers_of(held)
    # An optimizer may hold master copies and write them back later, as DeepSpeed's does.
    _protect(lambda s: s.learns and not any(p in _optimized for p in s.parameters))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
