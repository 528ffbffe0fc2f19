"""What DeepSpeed does around a head, and how deferred logits get through it.

- The engine hooks the gradient of each output, and may scale it.
- ZeRO-3 passes each module's inputs and outputs through autograd functions that ``detach`` them.
  They gather the weight for the backward pass, and free it afterwards.
- ``zero.Init`` replaces ``F.linear`` with an autograd function, which no tensor subclass sees.

A name that DeepSpeed changes is no longer recognised here, and the logits are then computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.fixes.loss.torch_utils import uncompiled

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def is_engine_hook(hook: Any) -> bool:
    """Whether this is the hook that the engine puts on a model's outputs."""
    is_its = str(getattr(hook, "__module__", "")).startswith("deepspeed.")
    return is_its and getattr(hook, "__qualname__", "").startswith("OutputBackwardHookManager.")


def changes_gradient(engine_hook: Callable[[Tensor], Tensor]) -> bool:
    """Whether the engine's hook scales gradients in the backward pass that is running.

    It does under accumulation, unless ``engine.backward`` has scaled the loss. Its first call also
    tells the engine that the pass has begun, which is so.
    """
    if torch._C._current_graph_task_id() == -1:
        return False
    return bool(engine_hook(torch.ones((), device="cpu")) != 1)


def lets_none_through(grad_fn: Any) -> bool:
    """If this is ZeRO-3's function on a module's output, make it pass None on, and return True.

    It returns gradients as they are. Torch would hand it zeros as large as the logits.
    """
    function = getattr(grad_fn, "_forward_cls", type(None))
    name = function.__module__.partition(".")[0], function.__name__
    if name != ("deepspeed", "PreBackwardFunctionForModule"):
        return False
    grad_fn.set_materialize_grads(False)
    return True


def has_plain_forward(layer: nn.Linear) -> bool:
    """Whether the layer's output is ``F.linear`` of its input, and its own hooks see it first."""
    is_plain = getattr(layer.forward, "__func__", None) is nn.Linear.forward
    return (
        is_plain and "weight" in layer._parameters and not nn.modules.module._global_forward_hooks
    )


def replace_output(layer: nn.Linear, hidden: Tensor, linear: Linear) -> Tensor:
    """Call in a pre-hook, and give the layer the result. Its output will be that of ``linear``.

    The layer's own matmul is skipped. ``linear`` runs in the first forward hook, while the weight
    is still gathered, on the input as ZeRO-3's pre-hooks left it.
    """
    remove_hooks(layer, _OutputHook)  # Left by a call that raised.
    layer.register_forward_hook(_OutputHook(linear), prepend=True)
    return _SkippedInput.of(hidden, layer)


class _OutputHook(TransientHook):
    fix = "loss"
    needed_to_run = True

    def __init__(self, linear: Linear) -> None:
        self._linear = linear

    @uncompiled
    def __call__(self, layer: nn.Linear, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        remove_hooks(layer, _OutputHook)
        if not (args and isinstance(args[0], _SkippedInput)):
            return None  # Another pre-hook replaced the input, and the matmul has run.
        return self._linear(args[0].as_subclass(Tensor), layer.weight, layer.bias)


class _SkippedInput(Tensor):
    """A layer's input, whose product with that layer's weight has no tokens."""

    layer: nn.Linear

    @staticmethod
    def of(tensor: Tensor, layer: nn.Linear) -> _SkippedInput:
        """Return ``tensor``, marked."""
        with torch._C._DisableTorchDispatch():
            marked = tensor.as_subclass(_SkippedInput)
        marked.layer = layer
        return marked

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.detach:
                return cls.of(args[0].detach(), args[0].layer)
            if func in (torch._C._nn.linear, Tensor.matmul, torch.addmm):
                input, weight = args[1:3] if func is torch.addmm else (*args, None)[:2]
                if isinstance(input, cls) and _is_view_of(weight, input.layer.weight):
                    return input.new_empty(0, input.layer.out_features)
            return func(*args, **kwargs or {})


def _is_view_of(tensor: object, weight: Tensor) -> bool:
    return tensor is weight or getattr(tensor, "_base", None) is weight
