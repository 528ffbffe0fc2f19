"""The two calls around a framework's own ``to_empty()`` and initialiser. All ranks make both."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.distributed import all_gather, raise_on_all_ranks, union, world_groups
from fixkit.fixes.init import (
    arrival,
    emptying,
    handover,
    ledger,
    parts,
    ranks,
    repair,
    shards,
    stored,
    ties,
)
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.plan import make_plan
from fixkit.fixes.init.slots import Slot, by_tensor, obstacle, slots_of
from fixkit.fixes.init.sources import describe, name_of
from fixkit.fixes.init.wording import listed, tensors
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

_WAITING = "The model is on the meta device, and the framework will give it memory."


def before(run: Run) -> bool:
    """Check the source and note what the model has. Return whether any rank is on meta."""
    model, settings, groups = run.model, run.config.init, world_groups()
    if shards.is_sharded(model):  # Ranks that differ would now take different paths.
        shards.reshard(model)
        shards.refresh(model)
        lacking = [slot.name for slot in slots_of(model) if slot.saved and slot.tensor.is_meta]
        ledger.note(model, handover.hand_over(model, groups, lacking))
        handover.release(model)
    with raise_on_all_ranks(groups), torch.no_grad():
        slots = slots_of(model)
        on_meta = [slot for slot in slots if slot.tensor.is_meta]
        if settings.repair and on_meta and not any(slot.saved for slot in on_meta):
            ledger.note(model, repair.restore_buffers(model, Blueprint(model)))
    waiting = any(slot.tensor.is_meta and slot.kind != "attribute" for slot in slots)
    if not any(all_gather(groups, waiting).values()):
        return False

    with raise_on_all_ranks(groups), torch.no_grad():
        _check_and_tie(run, slots)
        ledger.remember_ties(slots)
        for slot in slots:
            record = ledger.record_of(slot.module)
            record.awaited = True
            record.shapes.setdefault(slot.attr, tuple(slot.shape))
            if not slot.tensor.is_meta and (settings.repair or ledger.was_loaded(slot)):
                record.valued.add(slot.attr)
            if slot.attr in record.held and slot.whole:  # The script may have changed it since.
                record.held[slot.attr] = slot.tensor.detach()
        emptying.watch(model, keep_ties=settings.repair)
    run.report.add(Finding("init", "not_needed", _WAITING, topic=arrival.TOPIC))
    return True


def is_pending(model: nn.Module) -> bool:
    """Whether ``before`` has been called for ``model``, and ``restore`` has not."""
    return any(map(emptying.is_watched, model.modules()))


def restore(run: Run) -> None:
    """Give back the values that the model had, on any rank, before the framework's initialiser."""
    model, groups = run.model, world_groups()
    with raise_on_all_ranks(groups), torch.no_grad():
        emptying.unwatch(model)
        shards.reshard(model)
        slots = slots_of(model)
        if kept := emptying.put_back(slots):
            seen = f"The framework initialised {listed(kept)}, which had their weights already."
            ledger.note(model, [Finding("init", "fixed", seen, "Put those back.", repair.SETTING)])
        lacking = [slot.name for slot in slots if slot.saved and _is_reinitialised(slot)]
    ledger.note(model, handover.hand_over(model, groups, lacking))
    handover.release(model)


def finish(run: Run) -> list[Finding]:
    """Set what the framework's initialiser skipped, and note what has yet to arrive."""
    model, settings, groups = run.model, run.config.init, world_groups()
    with raise_on_all_ranks(groups):
        slots = [group[0] for group in by_tensor(slots_of(model))]
        fresh = [slot for slot in slots if _is_reinitialised(slot)]
        lost = arrival.vanished(fresh) if settings.load_into_meta else []
        skipped = [slot.name for slot in fresh if settings.repair and arrival.is_unwritten(slot)]
    # Where one rank had the weights, FSDP has sent them to the others.
    all_meta = all(all_gather(groups, any(map(arrival.is_matrix, fresh))).values())
    owed = union(groups, lost if all_meta else [])
    skipped = union(groups, skipped)
    random_state = ranks.random_state(groups if skipped else [])
    with raise_on_all_ranks(groups), torch.no_grad(), ranks.same_random_numbers(random_state):
        if settings.repair:
            ledger.note(model, _set_skipped(model, slots, skipped))
            ledger.note(model, _broken_ties(model))
        for record in ledger.records_in(model):
            record.valued.clear()
            record.shapes.clear()
            record.inspected = True
    ready = Finding(
        "init", "not_needed", "The framework gave the model memory.", topic=arrival.TOPIC
    )
    return arrival.expect(slots, owed, skipped) or [ready]


def _check_and_tie(run: Run, slots: Sequence[Slot]) -> None:
    """Fail early on a source that does not fit. Restore ties now, which sharding makes too late."""
    model, settings = run.model, run.config.init
    records = ledger.records_in(model)
    if obstacle(model) is not None or any(record.shapes for record in records):
        return
    if settings.weights is not None and not any(record.source for record in records):
        source, origin = describe(settings.weights), name_of(settings.weights)
        plan = make_plan(model, source, origin, settings.initialize, early=True)
        families = [family for family, _ in plan.loads]
    else:
        families = ties.families(slots, Blueprint(model).ties()) if settings.repair else []
    retied = []
    for family in families:
        distinct = [group[0] for group in by_tensor(family)]
        valued = [slot for slot in distinct if not slot.tensor.is_meta]
        if len(distinct) > 1 and len(valued) <= 1 and ties.can_tie(family):
            retied.append(ties.spelt(family))
            kept = (valued or distinct)[0]
            ties.merge_in_optimizers(run.optimizers, [s.tensor for s in distinct], kept.tensor)
            ties.tie(family, kept)
    ledger.note(model, [repair.tied(retied, repair.SETTING)] if retied else [])


def _is_reinitialised(slot: Slot) -> bool:
    return slot.attr in ledger.record_of(slot.module).reinitialised


def _set_skipped(model: nn.Module, slots: Sequence[Slot], skipped: list[str]) -> list[Finding]:
    """Compute buffers and set vectors, and take those out of ``skipped``."""
    # A matrix without values means that a load is missing, which an initialiser would hide.
    from_scratch = not any(arrival.is_matrix(slot) and slot.name in skipped for slot in slots)
    blueprint = Blueprint(model)
    buffers: list[str] = []
    vectors: list[str] = []
    unknown: list[str] = []
    for slot in slots:
        unmarkable = _is_reinitialised(slot) and not (slot.saved or slot.tensor.is_floating_point())
        if not (unmarkable or (slot.name in skipped and (from_scratch or not slot.saved))):
            continue
        if (values := blueprint.initial(slot)) is None:
            unknown += [slot.name] if unmarkable else []
            continue
        parts.write(stored.of_tensor(slot.name, values), slot)
        (vectors if slot.saved else buffers).append(slot.name)
    skipped[:] = [name for name in skipped if name not in {*buffers, *vectors}]
    findings = [repair.rebuilt(buffers, repair.SETTING)] if buffers else []
    if vectors:
        seen = f"The framework's initialiser skipped {tensors(len(vectors))}: {listed(vectors)}."
        findings.append(Finding("init", "fixed", seen, "Set them with the model's.", "init.repair"))
    if unknown:
        findings.append(repair.unchecked(unknown, repair.SETTING))
    return findings + repair.restore_buffers(model, blueprint)


def _broken_ties(model: nn.Module) -> list[Finding]:
    slots = slots_of(model)
    declared = [*ledger.known_ties(slots), *Blueprint(model, plain=False).ties()]
    families = [family for family in ties.families(slots, declared) if len(by_tensor(family)) > 1]
    return [repair.split_by_sharding(f) for f in families if not all(slot.whole for slot in f)]
