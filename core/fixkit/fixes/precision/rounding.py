"""Measures the share of updates that bf16 weights lose to rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fixkit.fixes.precision.cures import ROUNDING
from fixkit.fixes.precision.shards import is_plain, local
from fixkit.fixes.precision.takeover import Takeover
from fixkit.report.finding import Finding, Notify
from fixkit.steps import Microbatch, StepWatcher

WORTH_A_WARNING = 0.1
_SAMPLES = 2048  # Of each tensor.
_MOST_TRIES = 100
# An optimizer whose state has such a key keeps what rounding drops.
_COMPENSATIONS = ("kahan", "comp", "master", "remainder")


@dataclass
class _Sample:
    """Evenly spread elements of one parameter, before a step."""

    parameter: Tensor
    size: int
    places: Tensor
    before: Tensor
    pushed: Tensor | None = None

    def note_gradient(self) -> None:
        gradient = self.parameter.grad
        # FSDP changes the size of a parameter and of its gradient as it gathers them.
        if gradient is not None and not gradient.is_sparse and local(gradient).numel() == self.size:
            self.pushed = local(gradient).take(self.places) != 0

    def counts(self) -> tuple[float, float]:
        """Estimate how many elements had a gradient, and how many of them stayed as they were."""
        values = local(self.parameter).detach()
        if self.pushed is None or values.numel() != self.size:
            return 0.0, 0.0
        lost = self.pushed & (values.take(self.places) == self.before)
        weight = values.numel() / len(self.places)
        return weight * int(self.pushed.sum()), weight * int(lost.sum())


class RoundingMeter(StepWatcher):
    """Samples the first step at the full learning rate, and a few of a warm-up on the way there.

    Args:
        optimizer: One for which ``at_risk`` finds parameters.
        advice: The remedy, for the warning.
    """

    fix = "precision"

    def __init__(self, optimizer: Optimizer, notify: Notify, advice: str) -> None:
        self._optimizer, self._notify, self._advice = optimizer, notify, advice
        self._samples: list[_Sample] = []
        self._rate = self._measured_rate = 0.0
        self._is_full_rate = False
        self._tries = 0
        self._finding: Finding | None = None
        self._handle: Any = optimizer.register_step_pre_hook(torch.compiler.disable(self._sample))

    def after_backward(self, microbatch: Microbatch) -> None:
        for sample in self._samples:  # Some trainers run the backward pass inside the step.
            sample.note_gradient()

    def after_update(self) -> None:
        samples, self._samples = self._samples, []
        if not samples:
            return
        counts = [sample.counts() for sample in samples]
        pushed, lost = (sum(column) for column in zip(*counts, strict=True))
        self._tries += 1
        if pushed:
            self._measured_rate = self._rate
            self._finding = self._describe(lost / pushed)
        if (pushed and self._is_full_rate) or self._tries >= _MOST_TRIES:
            self.close()

    def close(self) -> None:
        self._handle.remove()
        finding, self._finding, self._samples = self._finding, None, []
        if finding is not None and not _compensates(self._optimizer):
            self._notify(finding)

    def _sample(self, optimizer: Optimizer, *_: Any) -> None:
        skipped = getattr(optimizer, "found_inf", None)  # A fused optimizer skips by itself.
        if skipped is not None and bool(skipped):
            return
        groups = [group for group in optimizer.param_groups if group.get("lr") != 0]
        rate = max((float(group.get("lr") or math.inf) for group in groups), default=0.0)
        peak = max((float(group.get("initial_lr") or 0) for group in groups), default=0.0)
        self._is_full_rate = rate >= peak or rate <= self._rate
        self._rate = rate
        if rate and (self._is_full_rate or rate >= 2 * self._measured_rate):
            self._samples = [_sample_of(parameter) for parameter in at_risk(groups)]

    def _describe(self, share: float) -> Finding:
        rate = f" at a learning rate of {self._rate:.3g}" if math.isfinite(self._rate) else ""
        seen = f"In one step{rate}, bf16 rounding lost {share:.0%} of the updates."
        if share < WORTH_A_WARNING:
            return Finding("precision", "not_needed", seen, setting=ROUNDING)
        return Finding("precision", "warning", seen, self._advice, ROUNDING)


def at_risk(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    """Return the bf16 parameters of an optimizer's groups."""
    held = (parameter for group in groups for parameter in group["params"])
    return [p for p in held if p.requires_grad and p.dtype == torch.bfloat16 and is_plain(p)]


def needs_measuring(optimizer: Optimizer) -> bool:
    """Whether the optimizer takes hooks, and rounds bf16 weights to the nearest value."""
    if "_optimizer_step_pre_hooks" not in vars(optimizer):
        return False
    hooks = Takeover.of(optimizer)
    if (hooks and hooks.stochastic) or getattr(optimizer, "bf16_stochastic_round", False):
        return False
    return bool(at_risk(optimizer.param_groups))


def _sample_of(parameter: Tensor) -> _Sample:
    values = local(parameter).detach()
    stride = max(1, values.numel() // _SAMPLES)
    while math.gcd(stride, values.numel()) > 1:  # Else only a few columns would be met.
        stride += 1
    places = torch.arange(0, values.numel(), stride, device=values.device)
    sample = _Sample(parameter, values.numel(), places, values.take(places))
    sample.note_gradient()
    return sample


def _compensates(optimizer: Optimizer) -> bool:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    keys = {str(key).lower() for state in states for key in state}
    return any(word in key for key in keys for word in _COMPENSATIONS)
