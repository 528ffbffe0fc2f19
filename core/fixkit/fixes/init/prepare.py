"""The order in which the init fix works on a run: what its two hooks call."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.distributed import raise_on_all_ranks, world_groups
from fixkit.common.modules import has_shards
from fixkit.common.text import plural
from fixkit.errors import FixkitError
from fixkit.fixes.init import broadcast, materialize, overwrite, shards, state, verify
from fixkit.fixes.init.buffers import check_buffers, restore_buffers
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.tensor_refs import Submodule, tensor_refs
from fixkit.fixes.init.tied_weights import restore_ties
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run


def prepare_model(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    if run.name and run.config.init.weights is not None:  # They are the main model's.
        return
    if (reason := shards.missing_private_api(run.model)) is not None:
        _skip(run, reason)
        return
    part = overwrite.part_to_load(run)
    if run.materializes and materialize.before_framework(run, part):
        run.report.add(*_earlier_findings(run.model))
        return
    just_materialized = materialize.is_pending(run.model)
    # Only the calls around a framework's materializing are known to be made on every rank.
    everyone = world_groups() if run.materializes or just_materialized else None
    if just_materialized:
        materialize.restore_values(run.model)
    if part is not None:
        overwrite.load_once(run, part, everyone, just_materialized)
    if just_materialized:
        run.report.add(*materialize.finish(run))
    with raise_on_all_ranks(everyone or []):
        _repair_and_check(run)
    run.report.add(*overwrite.kept_on_request(run))
    if run.wrapped:
        broadcast.release(run.model)


def check_before_training(run: Run) -> None:
    """Raise ``FixkitError`` on every rank if training would start without its weights."""
    if shards.missing_private_api(run.model):  # The report says so already.
        return
    if materialize.is_pending(run.model):
        raise FixkitError(
            "Training starts, and the init fix was not called again after the model was "
            "materialized, so its weights were not loaded. That is a fault of the framework's "
            "adapter."
        )
    overwrite.part_to_load(run, last_call=True)
    run.report.add(*verify.check_loaded(run), *overwrite.kept_on_request(run))


def _skip(run: Run, reason: str) -> None:
    loaded = any(record.source for record in state.module_records(run.model))
    if materialize.is_pending(run.model) or not (loaded or run.config.init.weights is None):
        raise FixkitError(f"Cannot load the model's weights: {reason}. Build it in memory.")
    run.report.add(Finding("init", "warning", f"{reason}.", "Nothing was checked.", "init"))


def _repair_and_check(run: Run) -> None:
    settings = run.config.init
    if settings.repair:
        _repair_once(run.model)
    run.report.add(*_earlier_findings(run.model))
    # Rank 0 sends its weights only while the model is being sharded.
    rank = 0 if has_shards(run.model) else run.rank
    findings = verify.check_values(run.model, run.sharding == "fsdp", rank, run.resuming)
    if settings.check_optimizer and run.sharding in ("none", "ddp"):
        findings += verify.check_optimizers(run.model, run.optimizers)
    run.report.add(*findings or [Finding("init", "not_needed", "The model has its weights.")])


def _repair_once(model: nn.Module) -> None:
    """Restore the ties and buffers that the script's own load lost, or report them."""
    refs = tensor_refs(model)
    on_meta = [ref for ref in refs if ref.tensor.is_meta]
    repaired = all(state.module_record(ref.module).repaired for ref in refs)
    if (repaired and not on_meta) or Submodule.whole(model).unsupported_reason() is not None:
        return
    # A healthy model's constructor is run again only if it is a transformers model.
    replica = Replica(model, only_transformers=not on_meta)
    with torch.no_grad():
        state.add_findings(model, restore_ties(model, replica, after_load=False))
        if any(ref.persistent and ref.tensor.is_meta for ref in on_meta):
            return
        state.add_findings(model, restore_buffers(model, replica))
        state.add_findings(model, check_buffers(model, replica))
    for ref in refs:
        state.module_record(ref.module).repaired = True


def _earlier_findings(model: nn.Module) -> list[Finding]:
    """Return what was done to the model so far, also before this run's report existed."""
    findings = state.findings_of(model)
    if not (count := state.count(model, state.TensorState.LOADED)):
        return findings
    seen = f"load_state_dict would have left {plural(count, 'tensor')} on the meta device."
    done = "Materialized them, so the weights were loaded."
    loaded = Finding("init", "fixed", seen, done, "init.load_into_meta", topic="load_state_dict")
    return [loaded, *findings]
