"""Hooks of the precision fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.findings import Finding
from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.run import Run


@hookimpl
def fixkit_set_precision(run: Run) -> None:
    """Upcast the fp16 parameters that this run's scaler or optimizer cannot train."""
    from fixkit.precision.policy import LEFT

    findings = _set_precision(run)
    if all(finding.topic != LEFT for finding in findings):
        # Withdraws the warning of an earlier call, which knew less about the run.
        run.report.add(Finding("precision", "not_needed", "No fp16 is left.", topic=LEFT))
    run.report.add(*findings)


def _set_precision(run: Run) -> list[Finding]:
    from fixkit.precision import policy, upcast

    if run.training is False:
        return [policy.not_needed("The model is not being trained.")]
    choice = policy.choose(run.model, run.optimizers, run.optimizer_class, run.scaler)
    if not choice.parameters:
        return choice.findings
    if run.sharding in ("fsdp", "deepspeed"):
        return [policy.left_to_sharding(choice, run.sharding)]
    if run.wrapped:
        return [policy.left_to_ddp(choice)]
    if run.training is None and not run.optimizers and not run.model.training:
        return [policy.left_in_eval_mode(choice)]
    findings = upcast.carry_out(
        run.model, choice, run.optimizers, exact_buffers=run.config.precision.exact_buffers
    )
    if any(finding.status == "fixed" for finding in findings):
        findings += policy.half_only_kernels(run.model, run.autocast)
    return findings
