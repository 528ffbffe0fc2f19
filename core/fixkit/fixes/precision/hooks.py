"""The module hooks that keep a model running after some or all of it became fp32.

They go on every module, because any can be the outermost one: ``generate`` calls an encoder on its
own, adapters call ``forward`` directly, and activation checkpointing repeats single blocks.
"""

from typing import Any

import torch
from torch import nn, overrides

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.fixes.precision.buffers import is_mixed
from fixkit.fixes.precision.mixed import MixedDtypes, autocast_dtype, cast
from fixkit.fixes.precision.policy import NARROW

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def keep_running(model: nn.Module) -> None:
    """Put on the hooks that the model's present dtypes need, in place of any earlier ones."""
    mixed = is_mixed(model)
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        remove_hooks(module, _PrecisionHook)
        if not mixed:
            if _first_parameter(module) is not None:
                module.register_forward_pre_hook(_WidenInputs(), with_kwargs=True, prepend=True)
            continue
        if (match := _input_matcher(module)) is not None:
            module.register_forward_pre_hook(match, prepend=True)
        module.register_forward_pre_hook(_EnterMixed(), prepend=True)
        module.register_forward_hook(_LeaveMixed(), always_call=True)


class _PrecisionHook(TransientHook):
    """Base of the hooks of this fix."""

    needed_to_run = True


class _WidenInputs(_PrecisionHook):
    """Lets an fp32 module take the 16-bit inputs that it took before."""

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Inputs | None:
        inputs = args, kwargs
        weight = _first_parameter(module)
        if weight is None or weight.dtype != torch.float32 or autocast_dtype(weight.device):
            return None  # The user has called half() again, or autocast does the work.
        widened: _Inputs = cast(inputs, NARROW, torch.float32)
        return widened


class _MatchInput(_PrecisionHook):
    """Gives a layer its inputs in the dtype of one of its parameters."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        parameter = getattr(module, self.name)
        if parameter.dtype not in (*NARROW, torch.float32) or autocast_dtype(parameter.device):
            return None
        return cast(args, (*NARROW, torch.float32), parameter.dtype)


class _EnterMixed(_PrecisionHook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        modes = overrides._get_current_function_mode_stack()
        if not any(isinstance(mode, MixedDtypes) for mode in modes):
            overrides._push_mode(MixedDtypes(module))


class _LeaveMixed(_PrecisionHook):
    # There is no count of calls: torch skips this hook on KeyboardInterrupt, and the owner's next
    # call must then end the mode that was left behind.
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        modes = overrides._get_current_function_mode_stack()
        for index, mode in enumerate(modes):
            if isinstance(mode, MixedDtypes) and mode.owner is module:
                for _ in modes[index:]:
                    overrides._pop_mode()
                for later in modes[index + 1 :]:
                    overrides._push_mode(later)


def _input_matcher(module: nn.Module) -> _MatchInput | None:
    """Return a hook for a layer that looks at its input's dtype before any operation does."""
    if isinstance(module, nn.RNNBase):
        return _MatchInput("weight_ih_l0")
    if type(module).forward is nn.Linear.forward and "weight" in module._parameters:
        return _MatchInput("weight")  # The loss fix takes the head's input and computes later.
    return None


def _first_parameter(module: nn.Module) -> torch.Tensor | None:
    # A DataParallel replica holds its parameters under another name.
    own = getattr(module, "_former_parameters", module._parameters)
    for parameter in own.values():
        if isinstance(parameter, torch.Tensor) and parameter.is_floating_point():
            return parameter
    for child in module.children():
        if (parameter := _first_parameter(child)) is not None:
            return parameter
    return None
