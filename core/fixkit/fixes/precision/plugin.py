"""Hooks of the precision fix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding
from fixkit.steps import Microbatch, StepWatcher

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``precision``."""
    from fixkit.fixes.precision.config import PrecisionConfig

    return {"precision": PrecisionConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Refuse a setting that needs torchao where there is none, before the model is loaded."""
    from fixkit.fixes.precision import torchao_adam

    if run.training is not False:
        for key in torchao_adam.requested_keys(run.config.precision):
            torchao_adam.require_torchao(key)


@hookimpl
def fixkit_set_precision(run: Run) -> None:
    """Upcast the 16-bit parameters that this run's scaler or optimizer cannot train."""
    from fixkit.fixes.precision import fsdp
    from fixkit.fixes.precision.upcast import SKIPPED_TOPIC

    if "precision" in run.called_again:  # By then the optimizers and the casts are known.
        return
    findings = _upcast(run)
    if all(finding.topic != SKIPPED_TOPIC for finding in findings):
        # Withdraws the warning of an earlier call, which knew less about the run.
        run.report.add(Finding("precision", "not_needed", "No fp16 is left.", topic=SKIPPED_TOPIC))
    run.report.add(*findings)
    if run.sharding == "fsdp" and not run.wrapped and (mixed := fsdp.check_dtypes(run.model)):
        run.report.add(*mixed)
        run.report.publish()  # The wrapping comes next, and may raise.


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Convert the optimizers as the config asks, and watch for rounding and overflow."""
    from fixkit.fixes.precision import fsdp, torchao_adam

    # With the fix off, this undoes an earlier conversion.
    run.report.add(*torchao_adam.convert_optimizers(run))
    if not run.config.precision.enabled:
        return None
    if any(finding.topic == fsdp.MIXED_DTYPES_TOPIC for finding in run.report.findings):
        seen = "FSDP has accepted the model's dtypes."
        run.report.add(Finding("precision", "not_needed", seen, topic=fsdp.MIXED_DTYPES_TOPIC))
    return _WatcherGroup(list(_watchers(run)))


def _upcast(run: Run) -> list[Finding]:
    from fixkit.fixes.precision import fsdp, upcast

    if run.training is False:
        return [upcast.not_needed("The model is not being trained.", "not training")]
    settings = run.config.precision
    selection = upcast.select(
        run.model,
        run.optimizers,
        run.optimizer_class,
        run.scaler,
        bf16=settings.bf16_updates == "fp32",
    )
    if not selection.parameters:
        return selection.findings
    if run.sharding == "deepspeed" or (run.sharding == "fsdp" and run.wrapped):
        return [upcast.skipped_when_sharded(selection, run.sharding)]
    if run.wrapped:
        return [upcast.skipped_under_ddp(selection)]
    if run.training is None and not run.optimizers and not run.model.training:
        reason = "The model is in eval mode, so it may be a teacher."
        advice = "To train it, call model.train() before fixkit.apply."
        return [upcast.skipped(selection, reason, advice)]
    if run.sharding == "fsdp":
        uniform = fsdp.include_frozen(run.model, selection)
        if uniform is None:
            return [fsdp.skipped_for_uniform_dtype(selection)]
        selection = uniform
    findings = upcast.upcast_selection(
        run.model,
        selection,
        run.optimizers,
        exact_buffers=settings.exact_buffers,
        # FSDP casts weights and inputs unit by unit, which the hooks would undo.
        cast_hooks=run.sharding != "fsdp",
    )
    if any(finding.status == "fixed" for finding in findings):
        findings += upcast.check_attention_kernel(run.model, run.autocast)
    return findings


def _watchers(run: Run) -> Iterator[StepWatcher]:
    import torch

    from fixkit.common.optimizers import unwrap_optimizer
    from fixkit.fixes.precision.bf16_monitor import LostUpdateMonitor, can_lose_updates
    from fixkit.fixes.precision.fp16_overflow import OverflowMonitor

    if run.sharding != "deepspeed":
        for optimizer in filter(can_lose_updates, map(unwrap_optimizer, run.optimizers)):
            yield LostUpdateMonitor(optimizer, run.report.add, run.config.precision.bf16_updates)
    dtypes = {run.autocast, *(parameter.dtype for parameter in run.model.parameters())}
    if torch.float16 in dtypes or run.scaler:
        yield OverflowMonitor(run.model, run.report.add)


class _WatcherGroup(StepWatcher):
    """Passes the steps on to several watchers, since the hook returns only one."""

    fix = "precision"

    def __init__(self, watchers: Sequence[StepWatcher]) -> None:
        self._watchers = watchers

    def before_backward(self, microbatch: Microbatch) -> None:
        for watcher in self._watchers:
            watcher.before_backward(microbatch)

    def after_backward(self, microbatch: Microbatch) -> None:
        for watcher in self._watchers:
            watcher.after_backward(microbatch)

    def after_update(self) -> None:
        for watcher in self._watchers:
            watcher.after_update()

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.close()
