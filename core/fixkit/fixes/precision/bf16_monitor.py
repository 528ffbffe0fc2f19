"""Measures the fraction of updates that bf16 weights lose to rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fixkit.common.host_sync import PendingRead, is_capturing
from fixkit.common.optimizers import optimizer_params, step_was_skipped, unwrap_optimizer
from fixkit.common.tensors import local_shard
from fixkit.faults import safety_net
from fixkit.fixes.precision.torchao_adam import BF16_UPDATES, TorchaoStepHooks, has_local_values
from fixkit.report.finding import Finding, Notify
from fixkit.steps import Microbatch, StepWatcher

# Adapters lose fewer: the matrix that starts at zero takes every update.
_WARN_FROM_FRACTION = 0.9
_SAMPLES_PER_TENSOR = 2048
_MAX_SAMPLED_STEPS = 100
# An optimizer whose state has such a key compensates for rounding by itself.
_COMPENSATION_KEYS = ("kahan", "comp", "master", "remainder")
_ADVICE = {
    "keep": f"Set {BF16_UPDATES} to stochastic, which takes no more memory, or to fp32.",
    "stochastic": f"Set {BF16_UPDATES} to fp32.",
    "fp32": (
        "These weights could not be made fp32, or were cast back. Use mixed precision, not pure "
        f"bf16, or set {BF16_UPDATES} to stochastic."
    ),
}


@dataclass
class _Sample:
    """Evenly spread elements of one parameter, before a step."""

    parameter: Tensor
    numel: int
    indices: Tensor
    before: Tensor
    has_grad: Tensor | None = None

    def record_gradient(self) -> None:
        gradient = self.parameter.grad
        if gradient is None or gradient.is_sparse:
            return
        # FSDP changes the size of a parameter and of its gradient as it gathers them.
        if local_shard(gradient).numel() == self.numel:
            self.has_grad = _take(local_shard(gradient), self.indices) != 0

    def counts(self) -> PendingRead | None:
        """Estimate how many elements had a gradient, and how many of them stayed as they were."""
        values = local_shard(self.parameter).detach()
        if self.has_grad is None or values.numel() != self.numel:
            return None
        lost = self.has_grad & (_take(values, self.indices) == self.before)
        scale = values.numel() / len(self.indices)
        return PendingRead(scale * torch.stack([self.has_grad.sum(), lost.sum()]).float())


class _Sampler:
    """Samples one optimizer's first step at the peak learning rate, and some warm-up steps.

    Attributes:
        is_done: Whether it will sample no more.
    """

    def __init__(self, optimizer: Optimizer, notify: Notify, advice: str) -> None:
        self._optimizer, self._notify, self._advice = optimizer, notify, advice
        self._samples: list[_Sample] = []
        self._lr = self._measured_lr = 0.0
        self._is_at_peak = self._is_reduced = self.is_done = False
        self._sampled_steps = 0
        self._finding: Finding | None = None
        self._handle: Any = optimizer.register_step_pre_hook(torch.compiler.disable(self._on_step))

    def record_gradients(self) -> None:
        for sample in self._samples:
            sample.record_gradient()

    def measure(self) -> None:
        samples, self._samples = self._samples, []
        if samples:
            reads = [sample.counts() for sample in samples]
            counts = [read.result().tolist() for read in reads if read is not None]
            with_grad, lost = (sum(column) for column in zip((0, 0), *counts, strict=True))
            self._sampled_steps += 1
            if with_grad:
                self._measured_lr = self._lr
                self._finding = self._describe(lost / with_grad)
            self.is_done = bool(with_grad) and self._is_at_peak
        if self.is_done or self._sampled_steps >= _MAX_SAMPLED_STEPS:
            self.close()

    def close(self) -> None:
        self._handle.remove()
        finding, self._finding, self._samples, self.is_done = self._finding, None, [], True
        if finding is not None and not _compensates(self._optimizer):
            self._notify(finding)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.is_done or is_capturing():
            return
        with safety_net(self._notify, LostUpdateMonitor.fix, LostUpdateMonitor.checks) as attempt:
            if not step_was_skipped(optimizer):
                self._sample(optimizer)
        self.is_done = attempt.failed

    def _sample(self, optimizer: Optimizer) -> None:
        groups = [group for group in optimizer.param_groups if group.get("lr") != 0]
        lr = max((float(group.get("lr") or math.inf) for group in groups), default=0.0)
        # torch's schedulers leave these keys. A loop that sets the rate itself leaves none.
        peaks = (group.get("max_lr") or group.get("initial_lr") or 0 for group in groups)
        peak = max(map(float, peaks), default=0.0)
        self._is_at_peak = 0 < peak <= lr or lr <= self._lr
        self._is_reduced = lr < peak / 2 if peak else 0 < self._lr < lr
        self._lr = lr
        if lr and (self._is_at_peak or lr >= 2 * self._measured_lr):
            updated = (parameter for group in groups for parameter in group["params"])
            self._samples = [_sample_of(p) for p in updated if _is_trainable_bf16(p)]

    def _describe(self, fraction: float) -> Finding:
        at_lr = f" at a learning rate of {self._lr:.3g}" if math.isfinite(self._lr) else ""
        seen = f"In one step{at_lr}, bf16 rounding lost {fraction:.0%} of the updates."
        if fraction < _WARN_FROM_FRACTION or self._is_reduced:
            return Finding("precision", "not_needed", seen, setting=BF16_UPDATES)
        return Finding("precision", "warning", seen, self._advice, BF16_UPDATES)


class LostUpdateMonitor(StepWatcher):
    """Measures what each optimizer loses, until it has reached its peak learning rate."""

    fix = "precision"
    checks = "the measurement of lost bf16 updates"

    def __init__(self, samplers: Sequence[_Sampler]) -> None:
        self._samplers = samplers

    def after_backward(self, microbatch: Microbatch) -> None:
        for sampler in self._samplers:  # Some trainers run the backward pass inside the step.
            sampler.record_gradients()

    def after_update(self) -> None:
        for sampler in self._samplers:
            sampler.measure()
        self._samplers = [sampler for sampler in self._samplers if not sampler.is_done]

    def close(self) -> None:
        for sampler in self._samplers:
            sampler.close()


def monitor_of(
    optimizers: Sequence[Optimizer], notify: Notify, bf16_updates: str
) -> LostUpdateMonitor | None:
    """Return a monitor, if an optimizer can lose updates. ``bf16_updates`` decides its advice."""
    lossy = filter(_can_lose_updates, map(unwrap_optimizer, optimizers))
    samplers = [_Sampler(optimizer, notify, _ADVICE[bf16_updates]) for optimizer in lossy]
    return LostUpdateMonitor(samplers) if samplers else None


def _can_lose_updates(optimizer: Optimizer) -> bool:
    """Whether the optimizer takes hooks, and rounds bf16 weights to the nearest value."""
    if "_optimizer_step_pre_hooks" not in vars(optimizer):
        return False
    hooks = TorchaoStepHooks.of(optimizer)
    if (hooks and hooks.stochastic) or getattr(optimizer, "bf16_stochastic_round", False):
        return False
    return any(map(_is_trainable_bf16, optimizer_params([optimizer])))


def _is_trainable_bf16(parameter: Tensor) -> bool:
    is_bf16 = parameter.dtype == torch.bfloat16
    return parameter.requires_grad and is_bf16 and has_local_values(parameter)


def _sample_of(parameter: Tensor) -> _Sample:
    values = local_shard(parameter).detach()
    stride = max(1, values.numel() // _SAMPLES_PER_TENSOR)
    while math.gcd(stride, values.numel()) > 1:  # Or the samples would fall in a few columns.
        stride += 1
    indices = torch.arange(0, values.numel(), stride, device=values.device)
    sample = _Sample(parameter, values.numel(), indices, _take(values, indices))
    sample.record_gradient()
    return sample


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """``values.take(indices)``, which MPS lacks. ``flatten`` would copy a strided tensor."""
    values, places = torch.atleast_1d(values), []
    for size in reversed(values.shape):
        places.append(indices % size)
        indices = indices // size
    return values[tuple(reversed(places))]


def _compensates(optimizer: Optimizer) -> bool:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    keys = {str(key).lower() for state in states for key in state}
    return any(word in key for key in keys for word in _COMPENSATION_KEYS)
