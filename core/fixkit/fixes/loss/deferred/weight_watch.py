"""Catches a projection that is no module's call, such as ``hidden @ embedding.weight.T``.

When the module that owns the weight is called in training, the weight's class is changed to a
subclass whose ``__torch_function__`` sees what it is multiplied with. It stays the same object, and
gets its class back at the first use that is no part of a forward pass, such as an optimizer's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_dense, is_zero3
from fixkit.fixes.loss.deferred import tracing
from fixkit.fixes.loss.deferred.intercept import HeadHook
from fixkit.fixes.loss.deferred.projection import CASTS, Projection, as_projection
from fixkit.fixes.loss.deferred.reporting import Stage
from fixkit.fixes.loss.deferred.storage import with_fallback
from fixkit.fixes.loss.torch_utils import uncompiled

_STILL_THE_WEIGHT = CASTS | {"T", "mT", "t", "transpose", "permute", "__getitem__"}
_MAX_IDLE_STEPS = 2
_MAX_IDLE_CALLS = 32  # No optimizer touches a frozen weight, so its steps cannot be counted.


class WeightWatch(TransientHook):
    """The pre-hook of a module whose own weights may be heads. It goes if none turns out to be.

    Attributes:
        heads: What handles a projection, by the weight's name.
    """

    def __init__(self, heads: Mapping[str, HeadHook], *, is_only_hook: bool) -> None:
        self.heads = heads
        named = [head.key for head in heads.values() if not head.reporter.is_guess]
        self._unseen_if_compiled = named if is_only_hook else []
        self._steps = self._calls = 0

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled():
            return
        if torch.compiler.is_compiling():
            for key in self._unseen_if_compiled:
                tracing.note(key, Stage.FULL.value, "it is compiled, and is no layer's call", True)
            return
        # FSDP1 puts a view of its flat parameter in either place.
        weights = {n: module._parameters.get(n, vars(module).get(n)) for n in self.heads}
        self._calls += 1
        self._steps += not any(isinstance(weight, _Watched) for weight in weights.values())
        for weight in weights.values():
            _unwatch(weight)
        reporters = [head.reporter for head in self.heads.values()]
        is_head = any(one.has_run and not one.is_dismissed for one in reporters)
        if any(head.marks_input for head in self.heads.values()):
            remove_hooks(module, WeightWatch)
        elif not is_head and (self._steps > _MAX_IDLE_STEPS or self._calls > _MAX_IDLE_CALLS):
            remove_hooks(module, WeightWatch)
            if all(one.is_guess for one in reporters):
                remove_hooks(module, HeadHook)
        else:
            for name, weight in weights.items():
                if (
                    weight is not None
                    and is_dense(weight)
                    and weight.dim() == 2
                    and not is_zero3(weight)
                ):
                    owner = _Owner(self.heads[name], max(weight.shape), is_fsdp_managed(module))
                    _watch(weight, owner)


def stop_watching(module: nn.Module) -> None:
    """Take the hook off ``module``, and give its weights their class back."""
    remove_hooks(module, WeightWatch)
    for weight in module._parameters.values():
        _unwatch(weight)


@dataclass
class _Owner:
    head: HeadHook
    width: int
    frees_weight: bool


class _Watched:
    """What a watched parameter and its views have in common."""

    _fixkit_is_dense = True

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _call(func, args, kwargs or {})


def _copy_unwatched(name: str) -> Any:
    def method(self: Tensor, argument: Any) -> Any:
        _unwatch(self)
        return getattr(self, name)(argument)

    return method


def _watched_class(base: type[Tensor]) -> type[Tensor]:
    """Python changes an object's class only to one with the same layout, so ``base`` is first."""
    members = {name: _copy_unwatched(name) for name in ("__deepcopy__", "__reduce_ex__")}
    members["__torch_function__"] = vars(_Watched)["__torch_function__"]
    return type(base.__name__, (base, _Watched), members)


_CLASSES = {base: _watched_class(base) for base in (Tensor, nn.Parameter)}


def _watch(tensor: Any, owner: _Owner) -> None:
    if type(tensor) in _CLASSES:
        tensor.__class__, tensor._fixkit_owner = _CLASSES[type(tensor)], owner


def _unwatch(tensor: Any) -> _Owner | None:
    if not isinstance(tensor, _Watched):
        return None
    tensor.__class__ = type(tensor).__bases__[0]
    owner: _Owner | None = vars(tensor).pop("_fixkit_owner", None)
    return owner


@uncompiled
def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    watched = [(leaf, owner) for leaf in tree_leaves((args, kwargs)) if (owner := _unwatch(leaf))]
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    if not watched:  # It is in a container that pytree does not open.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if not torch.is_grad_enabled() or name in ("grad", "data", "detach"):
        return func(*args, **kwargs)
    weight, owner = watched[0]
    projection = as_projection(func, args, kwargs)
    result: Any = None
    if projection is not None and projection.input is not weight:
        result = with_fallback(
            owner.head.reporter,
            lambda: _deferred(projection, owner),
            lambda: func(*args, **kwargs),
        )
    if result is None:
        result = func(*args, **kwargs)
    is_view = name in _STILL_THE_WEIGHT and args[0] is weight and isinstance(result, Tensor)
    if is_view and result.dim() == 2 and 2 * max(result.shape) > owner.width:
        watched.append((result, owner))
    for tensor, its_owner in watched:
        _watch(tensor, its_owner)
    return result


def _deferred(projection: Projection, owner: _Owner) -> Tensor | None:
    if 2 * len(projection.weight) <= owner.width:  # From the vocabulary, not onto it.
        return None
    return owner.head.defer(projection, weight_is_freed=owner.frees_weight)
