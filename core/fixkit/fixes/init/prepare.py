"""The order in which the init fix works on a run: what its two hooks call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from fixkit.common.distributed import raise_on_all_ranks, world_groups
from fixkit.common.tensors import view_key
from fixkit.common.text import plural
from fixkit.errors import FixkitError
from fixkit.faults import no_safety_net, safety_net
from fixkit.fixes.init import (
    broadcast,
    materialize,
    overwrite,
    rules,
    shards,
    state,
    unmatched,
    verify,
)
from fixkit.fixes.init.buffers import check_buffers, restore_buffers, unset_by_script
from fixkit.fixes.init.load_options import check_options
from fixkit.fixes.init.optimizers import check_optimizers
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.tensor_refs import Submodule, tensor_refs
from fixkit.fixes.init.tied_weights import restore_ties
from fixkit.report.finding import Effect, Finding

if TYPE_CHECKING:
    from fixkit.run import Run


@contextlib.contextmanager
def net_unless_loading(run: Run) -> Iterator[None]:
    """Catch faults, unless the run needs the fix for its weights or other ranks may wait."""
    with safety_net(run.report.add, "init", "the check of its weights"):
        is_needed = run.config.init.weights is not None or run.materializes
        is_needed = is_needed or bool(world_groups()) or materialize.is_pending(run.model)
        with no_safety_net() if is_needed else contextlib.nullcontext():
            yield


def prepare_model(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    _check_loads(run, keys=run.training is None)  # No adapter will call for a bare module.
    if run.name and run.config.init.weights is not None:  # They are the main model's.
        return
    if (reason := shards.missing_private_api(run.model)) is not None:
        _skip(run, reason)
        return
    part = overwrite.part_to_load(run)
    if run.policy.observes:
        _observe(run, part)
        return
    if run.materializes and materialize.before_framework(run, part):
        run.report.add(*_earlier_findings(run))
        return
    just_materialized = materialize.is_pending(run.model)
    # Only the calls around a framework's materializing are known to be made on every rank.
    everyone = world_groups() if run.materializes or just_materialized else None
    if just_materialized:
        materialize.restore_values(run, part)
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
    _check_loads(run, keys=not run.resuming)
    if shards.missing_private_api(run.model):  # The report says so already.
        return
    if materialize.is_pending(run.model):
        raise FixkitError(
            "Training starts, and the init fix was not called again after the model was "
            "materialized, so its weights were not loaded. That is a fault of the framework's "
            "adapter."
        )
    overwrite.part_to_load(run, last_call=True)
    if not run.policy.observes:
        run.report.add(*verify.check_loaded(run), *overwrite.kept_on_request(run))
    with safety_net(run.report.add, "init", "the check of its loads"):
        run.report.add(*verify.missed_loads(run))


def _check_loads(run: Run, keys: bool) -> None:
    if run.config.init.check_loads:
        with safety_net(run.report.add, "init", "the check of its loads"):
            run.report.add(*check_options(run), *unmatched.findings(run.model) if keys else ())


def _observe(run: Run, part: Submodule | None) -> None:
    """Only look. No rank waits for another, and a meta model is left to its framework."""
    with safety_net(run.report.add, "init", "the check of its weights"):
        on_meta = [ref for ref in tensor_refs(run.model) if ref.tensor.is_meta]
        if part is not None and (on_meta or run.config.init.overwrite is not False):
            run.report.add(overwrite.not_loaded(run, "rescued" if on_meta else "changed_result"))
        if on_meta and not rules.is_patched():
            names = set(verify.missed_by_meta_load(on_meta))
            for ref in (ref for ref in on_meta if ref.name in names):
                state.record(ref).missed = True
        would_load = rules.is_patched() and any(state.peek(ref).missed is True for ref in on_meta)
        # `mode: fix` would not stop a model that it, or the framework, fills.
        if not (on_meta and (run.materializes or would_load or part is not None)):
            _repair_and_check(run)
        elif not run.materializes:
            run.report.add(*verify.missed_loads(run))
            run.report.publish()  # The trainer's next call may be the one that fails.


def _skip(run: Run, reason: str) -> None:
    loaded = any(record.source for record in state.module_records(run.model))
    if materialize.is_pending(run.model) or not (loaded or run.config.init.weights is None):
        raise FixkitError(f"Cannot load the model's weights: {reason}. Build it in memory.")
    run.report.add(Finding("init", "not_needed", f"{reason}.", "Nothing was checked.", "init"))


def _repair_and_check(run: Run) -> None:
    settings = run.config.init
    with safety_net(run.report.add, "init", "restored ties and buffers"):
        if settings.repair:
            _repair_once(run)
    with safety_net(run.report.add, "init", "the check of its weights"):
        run.report.add(*_earlier_findings(run))
        findings = verify.check_values(run)
        if settings.check_optimizer and run.sharding in ("none", "ddp"):
            findings += check_optimizers(run)
        if run.training is None:  # No adapter will call before training.
            findings += verify.missed_loads(run)
        run.report.add(*findings or [Finding("init", "not_needed", "The model has its weights.")])
        if any(finding.topic == verify.META_TOPIC for finding in findings):
            run.report.publish()  # The trainer's next call may be the one that fails.
        elif any(finding.topic == verify.META_TOPIC for finding in run.report.findings):
            seen = "No tensor is left on the meta device."
            run.report.add(Finding("init", "not_needed", seen, topic=verify.META_TOPIC))


def _repair_once(run: Run) -> None:
    """Restore the ties and buffers that the script's own load lost, or report them."""
    model, refs = run.model, tensor_refs(run.model)
    on_meta = [ref for ref in refs if ref.tensor.is_meta]
    repaired = all(state.module_record(ref.module).repaired for ref in refs)
    if (repaired and not on_meta) or Submodule.whole(model).unsupported_reason() is not None:
        return
    parameters = {id(ref.tensor): ref.tensor for ref in refs if ref.kind == "parameter"}
    aliased = len(set(map(view_key, parameters.values()))) < len(parameters)
    # Where to_empty() is watched, separate copies and unusual buffers are the script's own.
    if on_meta or aliased or not rules.is_patched() or any(state.known_ties(refs)):
        # The user's constructors are run again only for a model that cannot run as it is.
        replica = Replica(model, only_transformers=not on_meta or run.policy.observes)
        with torch.no_grad():
            state.add_findings(model, restore_ties(model, replica, run.policy, after_load=False))
            if any(ref.persistent and ref.tensor.is_meta for ref in on_meta):
                return
            state.add_findings(model, restore_buffers(model, replica, run.policy))
            if not rules.is_patched():
                state.add_findings(model, check_buffers(model, replica))
    for ref in refs:
        state.module_record(ref.module).repaired = True


def _earlier_findings(run: Run) -> list[Finding]:
    """Return what was done to the model so far, also before this run's report existed."""
    model = run.model
    findings = state.findings_of(model) + (unset_by_script(model) if run.config.init.repair else [])
    if count := state.count(model, state.TensorState.LOADED):
        would_run = any(record.meets_initializer for record in state.module_records(model))
        would_run = would_run and run.policy.allows("changed_result")
        effect: Effect = "changed_result" if would_run else "rescued"
        seen = f"load_state_dict would have left {plural(count, 'tensor')} on the meta device."
        done = "Materialized them, so the weights were loaded."
        setting = "init.load_into_meta"
        findings.insert(0, Finding("init", "fixed", seen, done, setting, "load_state_dict", effect))
    if not all(run.policy.allows(finding.effect) for finding in findings):
        seen = f"The model was changed as it was loaded, before it got `mode: {run.policy.mode}`."
        done = "Give the mode to the whole process, in the config file or in FIXKIT_MODE."
        findings.append(Finding("init", "warning", seen, done, "init", "mode came late"))
    return findings
