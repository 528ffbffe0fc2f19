"""Names the first module whose output leaves the range of fp16, once that spoils the loss.

An overflow alone is no fault: T5 clamps its own, and a scaler skips the odd batch.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook
from fixkit.common.loss_sampling import LossSampler
from fixkit.common.tensors import is_dense
from fixkit.faults import safety_net
from fixkit.report.finding import Finding, Notify
from fixkit.steps import Microbatch, StepWatcher

_PASSES_AFTER_A_BAD_LOSS = 50


class _OverflowHook(TransientHook):
    """Records, without a device sync, whether a module turned finite input into inf or NaN.

    Attributes:
        overflowed: A flag for each module, in the order in which they first returned.
        failed: Whether it has raised, and so records no more.
    """

    def __init__(self, model: nn.Module, notify: Notify) -> None:
        self.names = weakref.WeakKeyDictionary({m: name for name, m in model.named_modules()})
        self.overflowed: dict[str, Tensor] = {}
        self.failed = False
        self._notify = notify

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling() or self.failed:
            return
        with safety_net(self._notify, OverflowMonitor.fix, OverflowMonitor.checks) as attempt:
            self._record(module, (args, kwargs), output)
        self.failed = attempt.failed

    def _record(self, module: nn.Module, inputs: Any, output: Any) -> None:
        # Only operations that autocast leaves alone: under bf16 it refuses to stack fp16 tensors.
        name, result = self.names.get(module), _first_activation(output)
        if name is None or result is None:
            return
        overflowed = ~result.amax().lt(torch.inf)  # True for NaN as well.
        if module._parameters:  # Elsewhere, -inf is likely to be a mask.
            overflowed |= result.amin().isinf()
        if (given := _first_activation(inputs)) is not None:
            overflowed &= (given.amax().isfinite() & given.amin().isfinite()).to(overflowed.device)
        earlier = self.overflowed.get(name)
        self.overflowed[name] = overflowed if earlier is None else earlier | overflowed


class OverflowMonitor(StepWatcher):
    """Reads the first losses and then one in ten. Only after a bad one does it hook the modules."""

    fix = "precision"
    checks = "the overflow check"

    def __init__(self, model: nn.Module, notify: Notify) -> None:
        self._model, self._notify = model, notify
        self._hook: _OverflowHook | None = None
        self._handles: list[Any] = []
        self._sampler = LossSampler()
        self._passes_left = 0
        self._loss_is_bad = self._done = False

    def before_backward(self, microbatch: Microbatch) -> None:
        is_read = not self._done and (
            self._sampler.is_due(microbatch.loss) or self._hook is not None
        )
        self._loss_is_bad = is_read and _has_bad_loss(microbatch)

    def after_backward(self, microbatch: Microbatch) -> None:
        # Hooks are added and removed only here, so that checkpointing recomputes the same ops.
        if self._hook is not None:
            self._read_flags(self._hook)
        elif self._loss_is_bad:
            self._add_hooks()

    def close(self) -> None:
        self._done = True
        self._remove_hooks()

    def _read_flags(self, hook: _OverflowHook) -> None:
        overflowed, hook.overflowed = hook.overflowed, {}
        self._passes_left -= 1
        found = (name for name, flag in overflowed.items() if self._loss_is_bad and flag)
        if (name := next(found, None)) is not None:
            self._report(name, self._model.get_submodule(name))
        if name is not None or hook.failed:
            self.close()
        elif not self._passes_left:
            self._remove_hooks()

    def _report(self, name: str, module: nn.Module) -> None:
        if any(_holds_nan(parameter) for parameter in module.parameters(recurse=False)):
            return  # The weight was NaN before this pass. The health check names it.
        where = f"{name or 'the model'} ({type(module).__name__})"
        seen = f"Under fp16, the first module to overflow is {where}, and the loss is not finite."
        done = "fp16 ends at 65,504, with or without a scaler. Use bf16, or fp32 for that module."
        self._notify(Finding("precision", "warning", seen, done, "precision", "overflow"))

    def _add_hooks(self) -> None:
        self._hook = hook = _OverflowHook(self._model, self._notify)
        self._passes_left = _PASSES_AFTER_A_BAD_LOSS
        self._handles = [
            module.register_forward_hook(hook, with_kwargs=True)
            for module in self._model.modules()
            if not isinstance(module, torch.jit.ScriptModule)
        ]

    def _remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._hook = [], None


def _has_bad_loss(microbatch: Microbatch) -> bool:
    """Whether the loss is not finite, other than as the mean over no label token."""
    loss = microbatch.loss
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        return False
    if loss.is_meta or math.isfinite(loss.item()):
        return False
    return microbatch.origin is None or bool(microbatch.origin.targets)


def _first_activation(value: Any) -> Tensor | None:
    """Return the first dense floating-point tensor, in any subclass of tuple, list or dict.

    Scalars are skipped: the loss of a batch with no label token is NaN without any overflow.
    """
    if type(value) is Tensor:
        is_float = value.is_floating_point() and value.element_size() > 1  # fp8 has no amax.
        has_values = is_dense(value) and not value.is_meta and value.numel() > 1
        return value.detach() if is_float and has_values else None
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if (found := _first_activation(item)) is not None:
                return found
    return None


def _holds_nan(parameter: Tensor) -> bool:
    if type(parameter) is not nn.Parameter or not parameter.requires_grad or parameter.is_complex():
        return False
    has_values = parameter.numel() > 0 and parameter.untyped_storage().nbytes() > 0
    return has_values and bool(parameter.detach().amax().isnan())
