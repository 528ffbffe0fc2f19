"""Names the first module whose output leaves the range of fp16."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.common.hooks import TransientHook
from fixkit.report.finding import Finding, Notify
from fixkit.steps import Microbatch, StepWatcher

_FIRST_PASSES = 2
_PASSES_AFTER_A_BAD_LOSS = 50
_INTERVAL = 10


class _Probe(TransientHook):
    """Notes, without waiting for the device, whether a module turned finite input into other.

    Attributes:
        passes_left: For how many more forward passes it does so.
        broke: The answer for each module, in the order in which they first returned.
    """

    def __init__(self, model: nn.Module) -> None:
        self.names = weakref.WeakKeyDictionary({m: name for name, m in model.named_modules()})
        self.passes_left = 0
        self.broke: dict[str, Tensor] = {}

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        if torch.compiler.is_compiling() or not self.passes_left:
            return
        name, result = self.names.get(module), _first_activation(output)
        if name is None or result is None:
            return
        broke = ~result.amax().lt(torch.inf)  # True for NaN as well.
        if module._parameters:  # Elsewhere, -inf is likely to be a mask.
            broke |= result.amin().isinf()
        if (given := _first_activation((args, kwargs))) is not None:
            broke &= torch.stack(given.aminmax()).isfinite().all().to(broke.device)
        self.broke[name] = self.broke[name] | broke if name in self.broke else broke


class OverflowFinder(StepWatcher):
    """Probes the first forward passes, and later those that follow a loss that was not finite."""

    fix = "precision"

    def __init__(self, model: nn.Module, notify: Notify) -> None:
        self._model, self._notify = model, notify
        self._probe = _Probe(model)
        self._handles: list[Any] = []
        self._passes = 0
        self._finite: Tensor | None = None
        self._done = False
        self._arm(_FIRST_PASSES)

    def before_backward(self, microbatch: Microbatch) -> None:
        loss = microbatch.loss
        if not self._done and isinstance(loss, Tensor):
            finite = loss.detach().isfinite().all()
            self._finite = finite if self._finite is None else finite & self._finite.to(finite)

    def after_backward(self, microbatch: Microbatch) -> None:
        # Hooks come and go only here: a checkpointed block must run twice in the same way.
        self._passes += 1
        if self._done:
            return
        if self._probe.passes_left:
            self._read()
        elif self._passes % _INTERVAL == 0:
            finite, self._finite = self._finite, None
            if finite is not None and not finite:
                self._arm(_PASSES_AFTER_A_BAD_LOSS)

    def close(self) -> None:
        self._done = True
        self._disarm()

    def _read(self) -> None:
        broke, self._probe.broke = self._probe.broke, {}
        self._probe.passes_left -= 1
        if (name := next((name for name, flag in broke.items() if flag), None)) is not None:
            self._report(name)
            self.close()
        # Hooks that noted nothing were compiled away, and taking them off would compile again.
        elif broke and not self._probe.passes_left:
            self._disarm()

    def _report(self, name: str) -> None:
        module = next(module for module, known in self._probe.names.items() if known == name)
        if any(_holds_nan(parameter) for parameter in module.parameters(recurse=False)):
            return  # The fault is older than this pass. The health check names the weight.
        where = f"{name or 'the model'} ({type(module).__name__})"
        seen = f"Under fp16, the first module to overflow is {where}: fp16 ends at 65,504."
        done = "A gradient scaler cannot cure that. Use bf16, or run that module in fp32."
        self._notify(Finding("precision", "warning", seen, done, "precision", "overflow"))

    def _arm(self, passes: int) -> None:
        self._probe.passes_left = passes
        self._handles = self._handles or [
            module.register_forward_hook(self._probe, with_kwargs=True)
            for module in self._model.modules()
            if not isinstance(module, torch.jit.ScriptModule) and module in self._probe.names
        ]

    def _disarm(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._finite = [], None
        self._probe.passes_left, self._probe.broke = 0, {}


def _first_activation(value: Any) -> Tensor | None:
    """Return the first plain floating-point tensor. A loss is none: with no target, it is NaN."""
    if type(value) is Tensor:
        is_dense = value.layout == torch.strided and not value.is_nested and not value.is_meta
        is_wide = value.is_floating_point() and value.element_size() > 1
        return value.detach() if is_dense and is_wide and value.numel() > 1 else None
    if isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if (found := _first_activation(item)) is not None:
                return found
    return None


def _holds_nan(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.untyped_storage().nbytes() > 0
    return is_plain and parameter.requires_grad and bool(parameter.isnan().any())
