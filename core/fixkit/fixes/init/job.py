"""The order in which the init fix works on a run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.common.distributed import raise_on_all_ranks, world_groups
from fixkit.errors import FixkitError
from fixkit.fixes.init import checks, framework, handover, ledger, once, shards
from fixkit.fixes.init.wording import tensors
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run


def give_weights(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    if (reason := shards.unfamiliar(run.model)) is not None:
        _step_aside(run, reason)
        return
    if run.materializes and framework.before(run):
        run.report.add(*_history(run))
        return
    just_materialized = framework.is_pending(run.model)
    # Only the calls around a framework's materialising are known to be made on every rank.
    everyone = world_groups() if run.materializes or just_materialized else None
    if just_materialized:
        framework.restore(run)
    once.load_once(run, everyone, just_materialized)
    if just_materialized:
        run.report.add(*framework.finish(run))
    with raise_on_all_ranks(everyone or []):
        _check(run)
    if run.wrapped:
        handover.release(run.model)


def _step_aside(run: Run, reason: str) -> None:
    loaded = any(record.source for record in ledger.records_in(run.model))
    if framework.is_pending(run.model) or not (loaded or run.config.init.weights is None):
        raise FixkitError(f"Cannot give the model its weights: {reason}. Build it in memory.")
    run.report.add(Finding("init", "warning", f"{reason}.", "Nothing was checked.", "init"))


def _check(run: Run) -> None:
    settings = run.config.init
    if settings.repair:
        once.repair_once(run.model)
    run.report.add(*_history(run))
    # Rank 0 sends its weights only while the model is being sharded.
    rank = 0 if shards.is_sharded(run.model) else run.rank
    findings = checks.check_values(run.model, run.sharding == "fsdp", rank, run.resuming)
    if settings.check_optimizer and run.sharding in ("none", "ddp"):
        findings += checks.check_optimizers(run.model, run.optimizers)
    run.report.add(*findings or [Finding("init", "not_needed", "The model has its weights.")])


def _history(run: Run) -> list[Finding]:
    findings = ledger.findings_in(run.model)
    count = sum(len(record.arrived) for record in ledger.records_in(run.model))
    if not count:
        return findings
    seen = f"load_state_dict would have left {tensors(count)} on the meta device."
    done = "Gave them memory, so the weights arrived."
    arrived = Finding("init", "fixed", seen, done, "init.load_into_meta", topic="load_state_dict")
    return [arrived, *findings]
