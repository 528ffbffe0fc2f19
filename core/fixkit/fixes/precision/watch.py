"""Puts together what the precision fix does while the steps run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from fixkit.fixes.precision import policy, rounding
from fixkit.fixes.precision.cures import ROUNDING
from fixkit.fixes.precision.overflow import OverflowFinder
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_ADVICE = {
    "keep": f"Set {ROUNDING} to stochastic, which takes no more memory, or to fp32.",
    "stochastic": f"Set {ROUNDING} to fp32.",
    "fp32": (
        "These weights could not be made fp32, or were cast back. Use mixed precision, not pure "
        f"bf16, or set {ROUNDING} to stochastic."
    ),
}


class PrecisionWatcher(StepWatcher):
    """The measure of bf16 rounding and the search for an fp16 overflow, where they apply."""

    fix = "precision"

    def __init__(self, run: Run) -> None:
        optimizers = [] if run.sharding == "deepspeed" else map(policy.innermost, run.optimizers)
        advice = _ADVICE[run.config.precision.bf16_updates]
        self._parts: list[StepWatcher] = [
            rounding.RoundingMeter(optimizer, run.report.add, advice)
            for optimizer in optimizers
            if rounding.needs_measuring(optimizer)
        ]
        dtypes = {run.autocast, *(parameter.dtype for parameter in run.model.parameters())}
        if torch.float16 in dtypes or run.scaler:
            self._parts.append(OverflowFinder(run.model, run.report.add))

    def before_backward(self, microbatch: Microbatch) -> None:
        for part in self._parts:
            part.before_backward(microbatch)

    def after_backward(self, microbatch: Microbatch) -> None:
        for part in self._parts:
            part.after_backward(microbatch)

    def after_update(self) -> None:
        for part in self._parts:
            part.after_update()

    def close(self) -> None:
        for part in self._parts:
            part.close()
