"""Hooks of the precision fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run
    from fixkit.steps import StepWatcher


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``precision``."""
    from fixkit.fixes.precision.config import PrecisionConfig

    return {"precision": PrecisionConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Refuse a setting that needs torchao where there is none, before the hours of loading."""
    from fixkit.fixes.precision import ao, cures

    if run.training is not False:
        for key in cures.asked(run.config.precision):
            ao.require(key)


@hookimpl
def fixkit_set_precision(run: Run) -> None:
    """Upcast the 16-bit parameters that this run's scaler or optimizer cannot train."""
    from fixkit.fixes.precision import policy, units

    if "precision" in run.called_again:  # By then the optimizers and the casts are known.
        return
    findings = _set_precision(run)
    if all(finding.topic != policy.LEFT for finding in findings):
        # Withdraws the warning of an earlier call, which knew less about the run.
        run.report.add(Finding("precision", "not_needed", "No fp16 is left.", topic=policy.LEFT))
    run.report.add(*findings)
    if run.sharding == "fsdp" and not run.wrapped and (mix := units.explain_mix(run.model)):
        run.report.add(*mix)
        run.report.publish()  # The wrapping comes next, and may raise.


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Convert the optimizers as the config asks, and watch for rounding and overflow."""
    from fixkit.fixes.precision import cures, units, watch

    run.report.add(*cures.apply(run))  # With the fix off, this undoes an earlier conversion.
    if not run.config.precision.enabled:
        return None
    if any(finding.topic == units.MIXED for finding in run.report.findings):
        seen = "FSDP has accepted the model's dtypes."
        run.report.add(Finding("precision", "not_needed", seen, topic=units.MIXED))
    return watch.PrecisionWatcher(run)


def _set_precision(run: Run) -> list[Finding]:
    from fixkit.fixes.precision import policy, units, upcast

    if run.training is False:
        return [policy.not_needed("The model is not being trained.")]
    settings = run.config.precision
    choice = policy.choose(
        run.model,
        run.optimizers,
        run.optimizer_class,
        run.scaler,
        bf16=settings.bf16_updates == "fp32",
    )
    if not choice.parameters:
        return choice.findings
    if run.sharding == "deepspeed" or (run.sharding == "fsdp" and run.wrapped):
        return [policy.left_to_sharding(choice, run.sharding)]
    if run.wrapped:
        return [policy.left_to_ddp(choice)]
    if run.training is None and not run.optimizers and not run.model.training:
        return [policy.left_in_eval_mode(choice)]
    if run.sharding == "fsdp":
        whole = units.with_frozen(run.model, choice)
        if whole is None:
            return [units.left_in_one_dtype(choice)]
        choice = whole
    findings = upcast.carry_out(
        run.model,
        choice,
        run.optimizers,
        exact_buffers=settings.exact_buffers,
        # FSDP casts weights and inputs unit by unit, which the hooks would undo.
        hooks=run.sharding != "fsdp",
    )
    if any(finding.status == "fixed" for finding in findings):
        findings += policy.half_only_kernels(run.model, run.autocast)
    return findings
