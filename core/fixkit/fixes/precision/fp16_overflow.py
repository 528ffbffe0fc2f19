"""Names the first module whose output leaves the range of fp16."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook
from fixkit.common.tensors import is_dense
from fixkit.report.finding import Finding, Notify
from fixkit.steps import Microbatch, StepWatcher

_FIRST_PASSES = 2
_PASSES_AFTER_A_BAD_LOSS = 50
_LOSS_CHECK_INTERVAL = 10


class _OverflowHook(TransientHook):
    """Records, without a device sync, whether a module turned finite input into inf or NaN.

    Attributes:
        passes_left: For how many more forward passes it does so.
        overflowed: A flag for each module, in the order in which they first returned.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names = weakref.WeakKeyDictionary({m: name for name, m in model.named_modules()})
        self.passes_left = 0
        self.overflowed: dict[str, Tensor] = {}

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling() or not self.passes_left:
            return
        name, result = self.names.get(module), _first_activation(output)
        if name is None or result is None:
            return
        overflowed = ~result.amax().lt(torch.inf)  # True for NaN as well.
        if module._parameters:  # Elsewhere, -inf is likely to be a mask.
            overflowed |= result.amin().isinf()
        if (given := _first_activation((args, kwargs))) is not None:
            overflowed &= torch.stack(given.aminmax()).isfinite().all().to(overflowed.device)
        earlier = self.overflowed.get(name)
        self.overflowed[name] = overflowed if earlier is None else earlier | overflowed


class OverflowMonitor(StepWatcher):
    """Checks the first forward passes, and later those that follow a loss that was not finite."""

    fix = "precision"

    def __init__(self, model: nn.Module, notify: Notify) -> None:
        self._model, self._notify = model, notify
        self._hook = _OverflowHook(model)
        self._handles: list[Any] = []
        self._passes = 0
        self._finite: Tensor | None = None
        self._done = False
        self._add_hooks(_FIRST_PASSES)

    def before_backward(self, microbatch: Microbatch) -> None:
        loss = microbatch.loss
        if not self._done and isinstance(loss, Tensor):
            finite = loss.detach().isfinite().all()
            self._finite = finite if self._finite is None else finite & self._finite.to(finite)

    def after_backward(self, microbatch: Microbatch) -> None:
        # Hooks are added and removed only here, so that checkpointing recomputes the same ops.
        self._passes += 1
        if self._done:
            return
        if self._hook.passes_left:
            self._read_flags()
        elif self._passes % _LOSS_CHECK_INTERVAL == 0:
            finite, self._finite = self._finite, None
            if finite is not None and not finite:
                self._add_hooks(_PASSES_AFTER_A_BAD_LOSS)

    def close(self) -> None:
        self._done = True
        self._remove_hooks()

    def _read_flags(self) -> None:
        overflowed, self._hook.overflowed = self._hook.overflowed, {}
        self._hook.passes_left -= 1
        if (name := next((name for name, flag in overflowed.items() if flag), None)) is not None:
            self._report(name)
            self.close()
        # Hooks that recorded nothing were compiled away, and removing them would recompile.
        elif overflowed and not self._hook.passes_left:
            self._remove_hooks()

    def _report(self, name: str) -> None:
        module = next(module for module, known in self._hook.names.items() if known == name)
        if any(_holds_nan(parameter) for parameter in module.parameters(recurse=False)):
            return  # The weight was NaN before this pass. The health check names it.
        where = f"{name or 'the model'} ({type(module).__name__})"
        seen = f"Under fp16, the first module to overflow is {where}: fp16 ends at 65,504."
        done = "A gradient scaler cannot fix that. Use bf16, or run that module in fp32."
        self._notify(Finding("precision", "warning", seen, done, "precision", "overflow"))

    def _add_hooks(self, passes: int) -> None:
        self._hook.passes_left = passes
        self._handles = self._handles or [
            module.register_forward_hook(self._hook, with_kwargs=True)
            for module in self._model.modules()
            if not isinstance(module, torch.jit.ScriptModule) and module in self._hook.names
        ]

    def _remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._finite = [], None
        self._hook.passes_left, self._hook.overflowed = 0, {}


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
    has_values = type(parameter) is nn.Parameter and parameter.untyped_storage().nbytes() > 0
    return has_values and parameter.requires_grad and bool(parameter.isnan().any())
