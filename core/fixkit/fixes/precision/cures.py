"""Applies ``precision.bf16_updates`` and ``precision.optimizer_state`` to a run's optimizers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fixkit.fixes.precision import ao, policy, takeover
from fixkit.fixes.precision.shards import local
from fixkit.fixes.precision.takeover import Takeover
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.fixes.precision.config import PrecisionConfig
    from fixkit.run import Run

ROUNDING, STATE = "precision.bf16_updates", "precision.optimizer_state"


def asked(settings: PrecisionConfig) -> list[str]:
    """Return the keys whose values need torchao."""
    wanted = {
        ROUNDING: settings.bf16_updates == "stochastic",
        STATE: settings.optimizer_state == "8bit",
    }
    return [key for key, is_wanted in wanted.items() if is_wanted and settings.enabled]


def apply(run: Run) -> list[Finding]:
    """Convert the optimizers in place. Called again with other settings, it follows those."""
    keys, findings = asked(run.config.precision), []
    if keys and run.sharding == "deepspeed":
        return [_not_applied(key, "DeepSpeed manages the optimizer.") for key in keys]
    if keys and not run.optimizers:
        return [_not_applied(key, "The trainer did not show its optimizer.") for key in keys]
    rounded: list[Tensor] = []
    packed: list[Tensor] = []
    converted: list[Tensor] = []
    for optimizer in map(policy.innermost, run.optimizers):
        hooks = Takeover.of(optimizer)
        if hooks is None and not keys:
            continue
        trained = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        has_bf16 = any(parameter.dtype == torch.bfloat16 for parameter in trained)
        wanted = [key for key in keys if key == STATE or has_bf16]
        if wanted and hooks is None:
            if (reason := takeover.obstacle(optimizer)) is not None:
                findings += [_not_applied(key, reason) for key in wanted]
                continue
            ao.require(wanted[0])
            hooks = Takeover(optimizer)
        if hooks is not None:
            hooks.stochastic, hooks.eight_bit = ROUNDING in keys, STATE in keys
            hooks.sharded = run.sharding == "fsdp"
            hooks.start(optimizer)
            rounded += filter(hooks.rounds, trained)
            packed += filter(hooks.packs, trained)
            converted += trained

    where = " on this rank" if run.sharding == "fsdp" else ""
    if rounded:
        seen = f"{_count(rounded):,} trainable parameters{where} are bf16."
        done = "Their updates are rounded stochastically, so none is lost on average."
        findings.append(Finding("precision", "fixed", seen, done, ROUNDING, "stochastic"))
    if packed:
        seen = f"Adam keeps moments for {_count(converted):,} parameters{where}."
        done = f"Those of {_count(packed):,} are in 8 bits."
        findings.append(Finding("precision", "fixed", seen, done, STATE, "8bit"))
    elif converted and STATE in keys:
        findings.append(_not_applied(STATE, "No tensor has a size that suits 8-bit blocks."))
    return findings


def _not_applied(key: str, reason: str) -> Finding:
    if key == ROUNDING:
        seen, done = "bf16 updates are not rounded stochastically.", f"Set {key} to fp32 instead."
    else:
        seen, done = "The optimizer's state is not put in 8 bits.", "It is left as it is."
    return Finding("precision", "warning", f"{seen} {reason}", done, key)


def _count(parameters: list[Tensor]) -> int:
    return sum(local(parameter).numel() for parameter in parameters)
