"""Tells a loop of a model's next forward pass, through whichever module that begins."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fixkit.adapting import TransientHook
from fixkit_torch import claims


class FirstCall(TransientHook):
    """A pre-hook that calls a method, and does not keep that method's object alive."""

    def __init__(self, method: Callable[[], None]) -> None:
        self._method = weakref.WeakMethod(method)
        self._handles: dict[int, Any] = {}
        self._call = torch.compiler.disable(FirstCall._call_eagerly)

    def put_on(self, module: nn.Module) -> None:
        """Hook a module, ahead of FSDP's hook, which swaps the parameters."""
        if id(module) not in self._handles:
            handle = module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)
            self._handles[id(module)] = handle
            settle_hook_order(module)

    def is_on(self, module: object) -> bool:
        """Whether it was put on this very module, and not on one that it is a copy of."""
        return id(module) in self._handles

    def remove(self) -> None:
        """Take it off every module."""
        while self._handles:
            self._handles.popitem()[1].remove()

    def __call__(self, module: nn.Module, args: Any, kwargs: Any = None) -> Any:
        # The loop has heard of a compiled call before it was traced.
        return None if torch.compiler.is_compiling() else self._call(self, module, args, kwargs)

    def _call_eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if (method := self._method()) is None:
            self.remove()
        if method is None or not self.is_on(module):
            return None
        hooks, earlier = module._forward_pre_hooks, set(module._forward_pre_hooks)
        method()
        # torch has listed this call's pre-hooks already, and would miss those of the fixes.
        for key, hook in [(key, hook) for key, hook in hooks.items() if key not in earlier]:
            if key in module._forward_pre_hooks_with_kwargs:
                args, kwargs = hook(module, args, kwargs) or (args, kwargs)
            elif (result := hook(module, args)) is not None:
                args = result if isinstance(result, tuple) else (result,)
        return args, kwargs


def settle_hook_order(module: nn.Module) -> None:
    """Insert the pre-hooks again. torch 2.7's compiler fails on one that was moved to the front."""
    hooks = list(module._forward_pre_hooks.items())
    module._forward_pre_hooks.clear()
    module._forward_pre_hooks.update(hooks)


def has_other_weights(model: nn.Module) -> bool:
    """Whether this call is traced, or given its weights from outside, as in meta-learning."""
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or not all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
        or any(
            name.startswith(("torch.nn.utils.stateless", "torch.export"))
            for name in claims.callers()
        )
    )
