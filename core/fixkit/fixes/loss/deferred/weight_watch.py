"""Catches a projection that is no module's call, such as ``hidden @ embedding.weight.T``.

When the module that owns the weight is called in training, the weight's class is changed to a
subclass whose ``__torch_function__`` sees what it is multiplied with. It stays the same object, and
gets its class back at the first use that is no part of a forward pass, such as an optimizer's, and
whenever ``torch.compile`` starts to trace.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_dense, is_zero3
from fixkit.fixes.loss.deferred import tracing
from fixkit.fixes.loss.deferred.intercept import HeadHook, is_being_transformed
from fixkit.fixes.loss.deferred.projection import CASTS, Projection, as_projection
from fixkit.fixes.loss.deferred.reporting import Stage
from fixkit.fixes.loss.deferred.storage import with_fallback
from fixkit.fixes.loss.torch_utils import uncompiled

_STILL_THE_WEIGHT = CASTS | {"T", "mT", "t", "transpose", "permute", "__getitem__"}
_AFTER_FORWARD = {"grad", "data", "detach"}
_MAX_IDLE_STEPS = 2
_MAX_IDLE_CALLS = 32  # No optimizer touches a frozen weight, so its steps cannot be counted.
_MAX_TRACES = 3  # A compiled function that takes the weight is traced again in each watched step.
_COMPILED = "it is compiled, and is no layer's call"

_owners: Any = WeakIdKeyDictionary()
"""The ``_Owner`` of each tensor that is being watched."""


class WeightWatch(TransientHook):
    """The pre-hook of a module whose own weights may be heads. It goes if none turns out to be.

    Attributes:
        heads: What handles a projection, by the weight's name.
        was_traced: Whether ``torch.compile`` has ended the watch since the last call.
    """

    def __init__(self, heads: Mapping[str, HeadHook], *, is_only_hook: bool) -> None:
        self.heads = heads
        self.was_traced = False
        named = [head.key for head in heads.values() if not head.reporter.is_guess]
        self._unseen_if_compiled = named if is_only_hook else []
        self._steps = self._calls = self._traces = 0

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() and torch.compiler.is_compiling():
            for key in self._unseen_if_compiled:
                tracing.note(key, Stage.FULL.value, _COMPILED, True)
        elif torch.is_grad_enabled():
            self._watch_weights(module)

    @uncompiled
    def _watch_weights(self, module: nn.Module) -> None:
        # FSDP1 puts a view of its flat parameter in either place.
        weights = {n: module._parameters.get(n, vars(module).get(n)) for n in self.heads}
        was_watched = [_unwatch(weight) for weight in weights.values()]
        if is_being_transformed():
            return
        self._calls += 1
        if not any(was_watched):
            self._steps += not self.was_traced
            self._traces, self.was_traced = (self._traces + 1) * self.was_traced, False
        reporters = [head.reporter for head in self.heads.values()]
        is_head = any(one.has_run and not one.is_dismissed for one in reporters)
        is_idle = not is_head and (self._steps > _MAX_IDLE_STEPS or self._calls > _MAX_IDLE_CALLS)
        if any(head.marks_input for head in self.heads.values()):
            remove_hooks(module, WeightWatch)
        elif is_idle or self._traces >= _MAX_TRACES:
            remove_hooks(module, WeightWatch)
            if is_idle and all(one.is_guess for one in reporters):
                remove_hooks(module, HeadHook)
            for one in reporters if is_head else ():
                one.note(Stage.FULL, _COMPILED, with_grad=True)
        else:
            if _unwatch_all not in callback_handler.start_callbacks:
                callback_handler.register_start_callback(_unwatch_all)
            for name, weight in weights.items():
                if weight is not None and _can_watch(weight):
                    is_freed = is_fsdp_managed(module)
                    _watch(weight, _Owner(self, self.heads[name], max(weight.shape), is_freed))


def stop_watching(module: nn.Module) -> None:
    """Take the hook off ``module``, and give its weights their class back."""
    remove_hooks(module, WeightWatch)
    for weight in module._parameters.values():
        _unwatch(weight)


@dataclass
class _Owner:
    watch: WeightWatch
    head: HeadHook
    width: int
    frees_weight: bool


def _can_watch(weight: Tensor) -> bool:
    return is_dense(weight) and weight.dim() == 2 and not is_zero3(weight)


def _watched_class(base: type[Tensor]) -> type[Tensor]:
    class Watched(base):  # type: ignore[valid-type, misc]
        _fixkit_is_dense = True

        @classmethod
        @uncompiled
        def __torch_function__(
            cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
        ) -> Any:
            return _call(func, args, kwargs or {})

        def __deepcopy__(self, memo: Any) -> Any:
            _unwatch(self)
            return self.__deepcopy__(memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            _unwatch(self)
            return self.__reduce_ex__(protocol)

    return Watched


_WATCHED = {base: _watched_class(base) for base in (Tensor, nn.Parameter)}
_UNWATCHED = {watched: base for base, watched in _WATCHED.items()}


def _watch(tensor: Tensor, owner: _Owner) -> None:
    if type(tensor) in _WATCHED:
        tensor.__class__, _owners[tensor] = _WATCHED[type(tensor)], owner


def _unwatch(tensor: Any) -> _Owner | None:
    if type(tensor) not in _UNWATCHED:
        return None
    tensor.__class__ = _UNWATCHED[type(tensor)]
    owner: _Owner | None = _owners.pop(tensor, None)
    return owner


def _unwatch_all(*_: object) -> None:
    for tensor in list(_owners.keys()):
        if owner := _unwatch(tensor):
            owner.watch.was_traced = True


def _call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    watched = [(leaf, owner) for leaf in tree_leaves((args, kwargs)) if (owner := _unwatch(leaf))]
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    if not watched:  # It is in a container that pytree does not open.
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if not torch.is_grad_enabled() or name in _AFTER_FORWARD:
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
