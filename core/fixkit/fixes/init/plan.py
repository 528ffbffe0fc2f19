"""Decides where each tensor of a model gets its values, and finds every fault before any write."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.init import adapters, fit, ledger, marks, names, parts, repair, shards, ties
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.slots import Slot, by_tensor, slots_of
from fixkit.fixes.init.stored import Stored
from fixkit.fixes.init.wording import listed, tensors
from fixkit.report.finding import Finding


@dataclass
class Plan:
    """What a load will write.

    Attributes:
        loads: The slots of each tensor that comes from the source, and its entry there.
        values: The slots of each tensor that the model's own code made, and its values.
        findings: What the user should know, once it is done.
        unused: The keys of the source that have no place in the model.
    """

    loads: list[tuple[list[Slot], Stored]] = field(default_factory=list)
    values: list[tuple[list[Slot], torch.Tensor]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)


def make_plan(
    model: nn.Module,
    source: Mapping[str, Stored],
    origin: str,
    initialize: Sequence[str],
    early: bool = False,
) -> Plan:
    """Plan the load of ``source`` into ``model``, or raise ``FixkitError``. Changes nothing.

    An ``early`` plan is a check before sharding. It leaves out what needs every value read, and
    the buffers, which the framework's initialiser may yet set.
    """
    slots = slots_of(model)
    try:
        return _plan(model, slots, source, origin, initialize, early)
    except FixkitError as error:
        if not (left := frozen_children(model, slots)):
            raise
        rest = [slot for slot in slots if slot.name.partition(".")[0] not in left]
        try:
            plan = _plan(model, rest, source, origin, initialize, early)
        except FixkitError:
            raise error from error.__cause__
        if plan.unused:  # The source is more likely the frozen part's.
            raise
    seen = f"{origin} fits the model without its frozen {listed(left)}."
    done = "That keeps the weights that it has. Check that they are the right ones."
    plan.findings.append(Finding("init", "warning", seen, done, "init.weights"))
    return plan


def frozen_children(model: nn.Module, slots: Sequence[Slot]) -> list[str]:
    """Return the children that may be a teacher: they have values, and only others are trained."""
    bare = {slot.name.partition(".")[0] for slot in slots if slot.saved and ledger.is_bare(slot)}
    return [
        name
        for name, child in shards.unwrapped(model).named_children()
        if name not in bare and any(p.requires_grad for p in model.parameters())
        if {p.requires_grad for p in child.parameters()} == {False} and any(child.children())
    ]


def _plan(
    model: nn.Module,
    every: Sequence[Slot],
    source: Mapping[str, Stored],
    origin: str,
    initialize: Sequence[str],
    early: bool,
) -> Plan:
    called = adapters.base_names(model, every, source, early)
    slots = [slot for slot in every if slot.name in called]
    keys = names.match(source, dict.fromkeys(called.values()), origin)
    entries = {
        slot.name: _as_grown(source[keys[called[slot.name]]], slot)
        for slot in slots
        if called[slot.name] in keys
    }
    pairs = [(slot, entries[slot.name]) for slot in slots if slot.saved and slot.name in entries]
    fit.check_kinds(pairs, origin)
    if not early:
        fit.check_range(pairs, origin)
    used = set(keys.values())
    dropped = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = [key for key in source if key not in used and not names.is_stale(key, dropped)]

    plan, blueprint = Plan(unused=unused), Blueprint(model)
    missing, retied = [], []
    for family in ties.families(slots, _declared_ties(slots, blueprint, called)):
        for group, entry in _assign(family, entries, origin, plan):
            if entry is None:
                missing.append(group)
            else:
                plan.loads.append((group, entry))
            if len(by_tensor(group)) > 1:
                retied.append(ties.spelt(group))
    # A copy of a tied head has no key, as the head has none.
    loaded = {slot.name: entry for group, entry in plan.loads for slot in group}
    copies = [(group, loaded.get(adapters.original_name(group[0].name))) for group in missing]
    plan.loads += [(group, entry) for group, entry in copies if entry is not None]
    missing = [group for group, entry in copies if entry is None]
    if retied:
        plan.findings.append(repair.tied(retied, "init.weights"))
    if not plan.loads:
        raise FixkitError(
            f"No key of {origin} ({listed(source)}) matches a tensor of the model "
            f"({listed(slot.name for slot in slots)}). Check that it is this model's checkpoint."
        )
    if missing:
        _plan_missing(model, missing, blueprint, initialize, origin, unused, plan)
    if not early:
        _plan_computed(slots, entries, blueprint, plan)
    if adapters.has_adapters(model) and any(name != base for name, base in called.items()):
        seen = f"The model has adapters, and {origin} is a base model's."
        done = "Loaded the base weights, and left the adapters as they are."
        plan.findings.append(Finding("init", "fixed", seen, done, "init.weights"))
    else:
        _note_lost_ties(plan, origin)
    if unused:
        seen = f"The model has no place for {tensors(len(unused))} of {origin}: {listed(unused)}."
        done = "They were left out. Check that the model is built as the saved one was."
        plan.findings.append(Finding("init", "warning", seen, done, "init.weights"))
    return plan


def _as_grown(entry: Stored, slot: Slot) -> Stored:
    """Allow for rows that the tokenizer fix added while the model waited on the meta device."""
    fitted = ledger.record_of(slot.module).shapes.get(slot.attr) == entry.shape
    return parts.grown(entry, slot) if fitted else entry


def _declared_ties(
    slots: Sequence[Slot], blueprint: Blueprint, called: Mapping[str, str]
) -> list[list[str]]:
    wrapped = {adapters.base_name(name): name for name in called}
    declared = [[wrapped.get(name, name) for name in group] for group in blueprint.ties()]
    return [*declared, *ledger.known_ties(slots)]


def _assign(
    family: list[Slot], entries: Mapping[str, Stored], origin: str, plan: Plan
) -> list[tuple[list[Slot], Stored | None]]:
    """Split a family into the tensors that it will be, each with its entry in the source."""

    def saved(slots: Sequence[Slot]) -> list[Stored]:
        return [entries[slot.name] for slot in slots if slot.name in entries]

    first = next(iter(saved(family)), None)
    same = _all_equal(saved(family))
    distinct = by_tensor(family)
    if same and ties.can_tie(family):
        return [(family, first)]
    for part in distinct:
        if not same and not _all_equal(saved(part)):
            raise FixkitError(
                f"The model ties {listed(slot.name for slot in part)}, but {origin} has different "
                "values for them. Build the model untied (tie_word_embeddings=False), or drop one."
            )
    plan.findings.append(repair.left_untied(family, same, "init.weights"))
    return [(part, next(iter(saved(part)), first)) for part in distinct]


def _all_equal(entries: Sequence[Stored]) -> bool:
    others = [entry for entry in entries if entry.place != entries[0].place]
    return all(
        torch.equal(ours, theirs.to(ours.dtype))
        for other in others
        for ours, theirs in zip(entries[0].blocks(), other.blocks(), strict=True)
    )


def _plan_missing(
    model: nn.Module,
    missing: list[list[Slot]],
    blueprint: Blueprint,
    initialize: Sequence[str],
    origin: str,
    unused: Sequence[str],
    plan: Plan,
) -> None:
    optional = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()

    def allowed(slot: Slot) -> bool:
        declared = slot.kind == "buffer" and any(re.search(p, slot.name) for p in optional)
        return declared or any(fnmatchcase(slot.name, pattern) for pattern in initialize)

    refused = [group[0].name for group in missing if not any(map(allowed, group))]
    # An adapter must start as a no-op, which the initialisers of its layers know nothing of.
    if adapters.has_adapters(model):
        raise FixkitError(
            f"The model has adapters, and {origin} lacks {listed(g[0].name for g in missing)}. "
            "Load the weights before adding adapters."
        )
    reached = {slot.name.partition(".")[0] for group, _ in plan.loads for slot in group}
    others = {name.partition(".")[0] for name in refused}
    if len(refused) > 2 and len(reached) == 1 and not unused and not others & reached:
        raise FixkitError(
            f"{tensors(len(refused))} of the model cannot be found in {origin}, which has nothing "
            f"for {listed(sorted(others))}: {listed(refused)}. If that is a teacher, give it its "
            "own weights first and freeze it with requires_grad_(False). Tensors that are new can "
            "be named in `initialize`."
        )
    if refused:
        layout = (
            f" It has {listed(unused)}, which the model has no place for. If those are the same "
            "weights in another layout, load them with the library that saved them."
        )
        raise FixkitError(
            f"{tensors(len(refused))} of the model cannot be found in {origin}: {listed(refused)}."
            f"{layout if unused else ''} Tensors that are new, such as a task head, can be named "
            "in `initialize`. One that is tied to another needs the tie made before loading."
        )
    made = [(group, blueprint.initial(group[0])) for group in missing]
    if skipped := [group[0].name for group, values in made if values is None]:
        raise FixkitError(
            f"{listed(skipped)} cannot be found in {origin}, and no initialiser sets all the "
            "values. Give the module a reset_parameters() that does, or add them to the source."
        )
    plan.values += [(group, values) for group, values in made if values is not None]
    seen = f"{listed(group[0].name for group in missing)} had no values in {origin}."
    done = "Set them with their module's initialiser."
    plan.findings.append(Finding("init", "fixed", seen, done, "init.initialize"))


def _plan_computed(
    slots: Sequence[Slot], entries: Mapping[str, Stored], blueprint: Blueprint, plan: Plan
) -> None:
    # to_empty() spares no parameter, so beside a meta parameter a real buffer was really computed.
    trusted = any(slot.kind == "parameter" and slot.tensor.is_meta for slot in slots)
    rebuilt: list[str] = []
    unknown: list[str] = []
    unchecked: list[str] = []
    for group in by_tensor(slots):
        slot = group[0]
        if any(one.saved for one in group) or (
            not slot.tensor.is_meta and (trusted or _is_set(slot))
        ):
            continue
        entry = entries.get(slot.name)
        if (values := blueprint.computed(slot)) is not None:
            if slot.tensor.is_meta or not slot.whole or not torch.equal(slot.tensor.cpu(), values):
                plan.values.append((group, values))
                rebuilt.append(slot.name)
        elif entry is not None and entry.shape == slot.shape:
            plan.loads.append((group, entry))
        else:
            (unknown if slot.tensor.is_meta else unchecked).append(slot.name)
    if unknown:
        raise FixkitError(
            f"{listed(unknown)} is on the meta device, no checkpoint holds it, and it could not be "
            f"computed again. {repair.BUFFER_REMEDY}"
        )
    if rebuilt:
        plan.findings.append(repair.rebuilt(rebuilt, "init.weights"))
    if unchecked:
        plan.findings.append(repair.unchecked(unchecked, "init.weights"))


def _is_set(slot: Slot) -> bool:
    """Whether a buffer is known to have kept its values, or got them, as the framework emptied."""
    record = ledger.record_of(slot.module)
    watched = slot.attr in record.reinitialised and slot.tensor.is_floating_point()
    return slot.attr in record.valued or (watched and not marks.is_marked(slot))


def _note_lost_ties(plan: Plan, origin: str) -> None:
    sharers: dict[object, list[str]] = {}
    for group, entry in plan.loads:
        if group[0].kind == "parameter":
            sharers.setdefault(entry.place, []).append(group[0].name)
    noted = " ".join(finding.seen for finding in plan.findings if finding.status == "warning")
    if lost := [" = ".join(n) for n in sharers.values() if len(n) > 1 and n[0] not in noted]:
        seen = f"Weights that are tied in {origin} are separate in the model: {listed(lost)}."
        done = (
            "Each got a copy. If to_empty() broke the tie, give the model a tie_weights() method."
        )
        plan.findings.append(Finding("init", "warning", seen, done, "init.weights"))
