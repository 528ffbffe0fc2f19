"""Hooks of the precision fix."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from fixkit.faults import safety_net
from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.fixes.precision.selection import Selection
    from fixkit.run import Run
    from fixkit.steps import StepWatcher

_UPCAST = "precision.upcast"


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``precision``."""
    from fixkit.fixes.precision.config import PrecisionConfig

    return {"precision": PrecisionConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Refuse a setting that needs torchao where there is none, before the model is loaded."""
    from fixkit.fixes.precision import torchao_adam

    if run.training is not False and run.policy.allows("changed_result"):
        for key in torchao_adam.requested_keys(run.config.precision):
            torchao_adam.require_torchao(key)


@hookimpl
def fixkit_set_precision(run: Run) -> None:
    """Upcast the 16-bit parameters that this run's scaler or optimizer cannot train."""
    from fixkit.fixes.precision import fsdp
    from fixkit.fixes.precision.upcast import SKIPPED_TOPIC

    if "precision" in run.called_again:  # By then the optimizers and the casts are known.
        return
    findings: list[Finding] = []
    with safety_net(run.report.add, "precision", "the upcast"):
        for selection in _selections(run):
            findings += _upcast(run, selection)
        if run.sharding == "fsdp" and not run.wrapped:
            findings += fsdp.check_dtypes(run.model)
    if all(finding.topic != SKIPPED_TOPIC for finding in findings):
        # Withdraws the warning of an earlier call, which knew less about the run.
        run.report.add(Finding("precision", "not_needed", "No fp16 is left.", topic=SKIPPED_TOPIC))
    run.report.add(*findings)
    is_refused = not run.policy.allows("changed_result")
    topics = (fsdp.MIXED_DTYPES_TOPIC, *[SKIPPED_TOPIC] * is_refused)
    if any(finding.topic in topics for finding in findings):
        run.report.publish()  # The error that it explains may come before the first update.


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Convert the optimizers as the config asks, and measure the updates that bf16 loses."""
    from fixkit.fixes.precision import bf16_monitor, fsdp, torchao_adam

    # With the fix off, this undoes an earlier conversion.
    run.report.add(*torchao_adam.convert_optimizers(run))
    if not run.config.precision.enabled or run.sharding == "deepspeed":
        return None
    if any(finding.topic == fsdp.MIXED_DTYPES_TOPIC for finding in run.report.findings):
        seen = "FSDP has accepted the model's dtypes."
        run.report.add(Finding("precision", "not_needed", seen, topic=fsdp.MIXED_DTYPES_TOPIC))
    # A value that the mode has refused is no ground for advising another.
    is_applied = run.policy.allows("changed_result")
    setting = run.config.precision.bf16_updates if is_applied else "keep"
    with safety_net(run.report.add, "precision", bf16_monitor.LostUpdateMonitor.checks):
        return bf16_monitor.monitor_of(run.optimizers, run.report.add, setting)
    return None


@hookimpl(specname="fixkit_watch_steps")
def fixkit_watch_overflow(run: Run) -> StepWatcher | None:
    """Watch a run that computes in fp16 for overflow."""
    import torch

    from fixkit.fixes.precision.fp16_overflow import OverflowMonitor

    with safety_net(run.report.add, "precision", OverflowMonitor.checks):
        dtypes = {run.autocast, *(parameter.dtype for parameter in run.model.parameters())}
        if run.config.precision.enabled and (torch.float16 in dtypes or run.scaler):
            return OverflowMonitor(run.model, run.report.add)
    return None


def _selections(run: Run) -> list[Selection]:
    from fixkit.fixes.precision.need import Scaling
    from fixkit.fixes.precision.selection import (
        Selection,
        not_needed,
        select,
        select_bf16,
        select_scaled_bf16,
    )

    settings = run.config.precision
    if run.training is False:
        return [Selection([], [not_needed("The model is not being trained.", "not training")])]
    fp16 = Selection([], [not_needed(f"{_UPCAST} is false.", "off")])
    if settings.upcast:
        fp16 = select(
            run.model,
            run.optimizers,
            Scaling(run.scaler, run.unscales, sharded=run.sharding == "fsdp"),
            planned=(run.optimizer_class, run.optimizer_options or {}),
            forced=_UPCAST in run.policy.forced,
            companions=[model for _, model in run.companions],
        )
    # Under FSDP the trainer may make fp32 weights itself, as Accelerate does.
    is_scaled = settings.upcast and run.scaler and run.sharding != "fsdp"
    if is_scaled and (bf16 := select_scaled_bf16(run.model, run.optimizers, run.device)):
        return [fp16, bf16]
    if settings.bf16_updates != "fp32":
        return [fp16]
    return [fp16, select_bf16(run.model, run.optimizers)]


def _upcast(run: Run, selection: Selection) -> list[Finding]:
    from fixkit.fixes.precision import fsdp, upcast

    if not selection.parameters:
        return selection.findings
    if (obstacle := _obstacle(run, selection)) is not None:
        return [obstacle]
    if run.sharding == "fsdp":
        uniform = fsdp.include_frozen(run.model, selection)
        if uniform is None:
            return [fsdp.skipped_for_uniform_dtype(selection)]
        selection = uniform
    if (refusal := _refusal(run, selection)) is not None:
        return [refusal]
    findings = upcast.upcast_selection(
        run.model,
        selection,
        run.optimizers,
        exact_buffers=run.config.precision.exact_buffers,
        # FSDP casts weights and inputs unit by unit, which the hooks would undo.
        cast_hooks=run.sharding != "fsdp",
    )
    if findings[0].status == "fixed":
        if selection.need.proof == "unseen" and _UPCAST not in run.policy.forced:
            done = f"{findings[0].done} For SGD with no scaler, `{_UPCAST}: false` keeps fp16."
            findings[0] = dataclasses.replace(findings[0], done=done)
        findings += upcast.check_attention_kernel(run.model, run.autocast)
    return findings


def _obstacle(run: Run, selection: Selection) -> Finding | None:
    """Return why no mode would upcast these parameters, if there is a reason."""
    from fixkit.fixes.precision import upcast

    if run.sharding == "deepspeed":
        return upcast.left_to_deepspeed()
    if run.wrapped:
        is_fsdp = run.sharding == "fsdp"
        return (upcast.skipped_under_fsdp if is_fsdp else upcast.skipped_under_ddp)(selection)
    may_be_teacher = run.training is None and not run.optimizers and not run.model.training
    if may_be_teacher and _UPCAST not in run.policy.forced:
        reason = "The model is in eval mode, so it may be a teacher."
        advice = "To train it, call model.train() before fixkit.apply. If it is one, freeze it."
        return upcast.skipped(selection, reason, advice)
    return None


def _refusal(run: Run, selection: Selection) -> Finding | None:
    """Return a warning if the mode forbids the upcast, or the run may well work without it."""
    from fixkit.fixes.precision.upcast import SKIPPED_TOPIC

    change, doubt = selection.change(), ""
    if selection.need.proof == "doubtful":
        change = dataclasses.replace(change, setting=_UPCAST)
        doubt = "Its eps is large enough to prevent NaN, so this may be intended."
    if (decision := run.policy.decide(change, "make them fp32", doubt=doubt)) is change:
        return None
    if selection.need.proof == "unseen" and not run.policy.observes:
        done = (
            "With SGD and no scaler the run works as it is, so `mode: exact` leaves them. "
            "For Adam or a scaler, call fixkit.upcast_trainable(model) first, or use `mode: fix`."
        )
        decision = dataclasses.replace(decision, done=done)
    return dataclasses.replace(decision, topic=SKIPPED_TOPIC)
