"""The head's inputs as they were when it ran. The weights are copied on write."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from fixkit.common.optimizers import optimizer_params
from fixkit.fixes.loss.chunked.linear import LinearInputs
from fixkit.fixes.loss.deferred.reporting import HeadReporter
from fixkit.fixes.loss.torch_utils import uncompiled, without_autocast

_sharing_weights: weakref.WeakSet[SavedHead] = weakref.WeakSet()
"""The saved heads that are still alive and still read the model's own weights."""

_optimized = WeakIdKeyDictionary()
"""The weights whose updates are known to come from a ``torch.optim`` optimizer."""


class SavedHead(LinearInputs):
    """The inputs of one call of a head, whose logits may be read at any later time.

    The weights are copied only if this object is still alive when they are about to change.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        chunk_size: int,
        reporter: HeadReporter,
    ) -> None:
        super().__init__(hidden, weight, bias, hidden.dtype)
        self.chunk_size = chunk_size
        self.reporter = reporter
        self.parameters = [weight] if bias is None else [weight, bias]
        self.requires_grad = any(t is not None for t in self.differentiable[1:])
        self._fingerprint: Tensor | None = self._current_fingerprint()
        _hook_optimizers()
        _sharing_weights.add(self)

    def copy_weights(self, copies: dict[Any, Tensor]) -> None:
        """Switch to copies of the weights. Heads with the same weights share ``copies``."""
        _sharing_weights.discard(self)
        if not self._is_unchanged():
            return  # Too late; ``values`` will say so if the logits are ever read.

        def copy(tensor: Tensor) -> Tensor:
            key = (tensor.data_ptr(), tensor.shape, tensor.stride(), self.dtype)
            if key not in copies:
                copies[key] = tensor.to(self.dtype, copy=True)
            return copies[key]

        hidden, weight, bias = self._values
        self._hold(hidden, copy(weight), None if bias is None else copy(bias))
        self._fingerprint = None

    def _is_unchanged(self) -> bool:
        # Fused optimizers and writes through ``.data`` leave the version counter as it was.
        if self._fingerprint is not None and (
            self._values[1].untyped_storage().size() == 0
            or not torch.equal(self._fingerprint, self._current_fingerprint())
        ):
            return False
        return super()._is_unchanged()

    def _current_fingerprint(self) -> Tensor:
        """Return the weight's first column and the bias."""
        _, weight, bias = self._values
        parts = [weight[:, 0]] if bias is None else [weight[:, 0], bias]
        with without_autocast(self.device):
            return torch.cat(parts).nan_to_num()


def copy_weights_before_write(parameters: Iterable[Tensor]) -> None:
    """Call before changing ``parameters`` in place."""
    if _sharing_weights:
        changing = {id(parameter) for parameter in parameters}
        _copy_weights_where(lambda head: any(id(p) in changing for p in head.parameters))


def copy_weights_after_backward(parameters: list[Tensor]) -> None:
    """Call during a backward pass: no hook announces an update that is written by hand."""
    unoptimized = [p for p in parameters if p.requires_grad and p not in _optimized]
    if unoptimized:
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: copy_weights_before_write(unoptimized))


def _copy_weights_where(chosen: Callable[[SavedHead], bool]) -> None:
    copies: dict[Any, Tensor] = {}
    # The list keeps every head's old tensors alive, so no address in ``copies`` is reused.
    for head, _ in [(head, head._values) for head in _sharing_weights if chosen(head)]:
        head.copy_weights(copies)


@uncompiled
def _optimizer_pre_hook(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    _copy_weights_before_step(optimizer)
    # Lightning and Composer run the forward pass inside step(), as its closure.
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        return None
    wrapped = functools.partial(_run_closure, closure, optimizer)
    if "closure" in kwargs:
        return args, {**kwargs, "closure": wrapped}
    return (args[0], wrapped, *args[2:]), kwargs


def _run_closure(
    closure: Any, optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return closure(*args, **kwargs)
    finally:
        _copy_weights_before_step(optimizer)


@uncompiled
def _copy_weights_before_step(optimizer: torch.optim.Optimizer) -> None:
    held = optimizer_params([optimizer])
    if optimizer not in _optimized:
        for item in (optimizer, *held):
            _optimized[item] = True
    copy_weights_before_write(held)
    # An optimizer may hold master copies and write them back later, as DeepSpeed's does.
    _copy_weights_where(
        lambda head: head.requires_grad and not any(p in _optimized for p in head.parameters)
    )


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_optimizer_pre_hook)
