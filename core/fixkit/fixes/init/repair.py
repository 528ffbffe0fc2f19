"""Restores the ties and computed buffers of a model whose weights someone else loaded."""

from collections.abc import Sequence

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.fixes.init import ledger, shards, ties
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.slots import Slot, by_tensor, exchange, home_device, memory_of, slots_of
from fixkit.fixes.init.wording import listed
from fixkit.report.finding import Finding

SETTING = "init.repair"
BUFFER_REMEDY = (
    "Set it in its module's reset_parameters(), or keep each argument of that module's constructor "
    "as an attribute of the same name."
)


def restore_ties(model: nn.Module, blueprint: Blueprint, after_load: bool) -> list[Finding]:
    """Tie again what a meta build, ``to_empty()`` or ``assign=True`` untied.

    Args:
        model: The model.
        blueprint: Its blueprint.
        after_load: Whether its weights have just arrived. At any other time, two equal copies may
            be the user's wish, and are only reported.
    """
    slots = slots_of(model)
    known = ledger.known_ties(slots)
    findings, retied = [], []
    for family in ties.families(slots, [*known, *blueprint.ties()]):
        parts = [group[0] for group in by_tensor(family)]
        if len(parts) == 1 or family[0].kind != "parameter":
            continue
        if not all(slot.whole for slot in family):
            findings.append(split_by_sharding(family))
            continue
        # A write through .data leaves no trace, so a tensor that seems unwritten gives way only to
        # one that was loaded.
        loaded = not all(map(ledger.is_emptied, parts))
        full = [
            slot
            for slot in parts
            if not (slot.tensor.is_meta or (loaded and ledger.is_unwritten(slot)))
        ]
        if not full:
            continue
        shared = len({memory_of(slot.tensor) for slot in full}) == 1
        same = shared or all(_equal(full[0].tensor, slot.tensor) for slot in full[1:])
        if same and (shared or after_load) and ties.can_tie(family):
            retied.append(ties.spelt(family))
            ties.tie(family, full[0])
            for slot in family:
                ledger.record_of(slot.module).emptied.discard(slot.attr)
        elif same and ties.can_tie(family):
            seen = f"Weights that the model's code ties are separate copies: {ties.spelt(family)}."
            done = "They will drift apart. If to_empty() untied them, call tie_weights()."
            findings.append(Finding("init", "warning", seen, done, SETTING))
        elif same or (after_load and loaded) or any(family[0].name in names for names in known):
            findings.append(left_untied(family, same, SETTING))
    return [tied(retied, SETTING), *findings] if retied else findings


def restore_buffers(model: nn.Module, blueprint: Blueprint) -> list[Finding]:
    """Compute the non-persistent buffers that are still on the meta device, where that can be."""
    slots = slots_of(model)
    device = shards.compute_device(model) or home_device(slots)
    names = []
    for group in by_tensor(slots):
        wanted = group[0].tensor.is_meta and not any(slot.saved for slot in group)
        if wanted and (values := blueprint.computed(group[0])) is not None:
            exchange(group, values.to(device))
            names.append(group[0].name)
    return [rebuilt(names, SETTING)] if names else []


def inspect_buffers(model: nn.Module, blueprint: Blueprint) -> list[Finding]:
    """Report non-persistent buffers that hold something else than the model's code computes."""
    odd = [
        slot.name
        for slot in slots_of(model)
        if slot.kind == "transient" and slot.whole and not slot.tensor.is_meta
        if (values := blueprint.computed(slot)) is not None and not _close(slot.tensor, values)
    ]
    if not odd:
        return []
    seen = f"Buffers differ from what the model's code computes: {listed(odd)}."
    done = (
        "If to_empty() left them so, the outputs are wrong: load with fixkit.load_weights, or "
        "start the script with `fixkit run`."
    )
    return [Finding("init", "warning", seen, done, SETTING)]


def mark_initialised(model: nn.Module) -> None:
    """Flag the filled parts of a transformers model as a normal build flags them.

    A build on the meta device leaves the flag out, and a later ``init_weights()`` or
    ``post_init()`` would then replace the loaded weights with random ones.
    """
    for module in {
        m for top in model.modules() if meta_replica.is_pretrained(top) for m in top.modules()
    }:
        if not any(slot.tensor.is_meta or ledger.is_emptied(slot) for slot in slots_of(module)):
            vars(module)["_is_hf_initialized"] = True


def tied(families: Sequence[str], setting: str) -> Finding:
    """Return the finding for ties that were restored."""
    seen = f"Tied weights had come apart: {listed(families)}."
    return Finding("init", "fixed", seen, "Tied them again.", setting)


def left_untied(family: Sequence[Slot], same_values: bool, setting: str) -> Finding:
    """Return the finding for a tie that cannot be restored without losing something."""
    if same_values and not all(slot.whole for slot in family):
        return split_by_sharding(family)
    difference = "dtype, device or requires_grad" if same_values else "their values"
    seen = f"The model's code ties {ties.spelt(family)}, but they differ in {difference}."
    return Finding("init", "warning", seen, "Left them separate.", setting)


def split_by_sharding(family: Sequence[Slot]) -> Finding:
    """Return the finding for a tie whose parts were sharded as separate parameters."""
    seen = f"The model's code ties {ties.spelt(family)}, but they were sharded separately."
    done = "They will drift apart. Tie them before sharding, and keep both in one FSDP unit."
    return Finding("init", "warning", seen, done, SETTING)


def rebuilt(names: Sequence[str], setting: str) -> Finding:
    """Return the finding for buffers that were computed again."""
    seen = f"Buffers that no checkpoint holds lacked their values: {listed(names)}."
    return Finding("init", "fixed", seen, "Restored them.", setting)


def unchecked(names: Sequence[str], setting: str) -> Finding:
    """Return the finding for buffers that may hold junk and cannot be computed again."""
    seen = f"No checkpoint holds {listed(names)}, and it could not be computed again."
    done = f"After to_empty() it holds junk unless the script sets it. {BUFFER_REMEDY}"
    return Finding("init", "warning", seen, done, setting)


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other.to(one.device))


def _close(held: torch.Tensor, values: torch.Tensor) -> bool:
    if not held.is_floating_point():
        return torch.equal(held.cpu(), values)
    # Wide enough for a buffer that has been through bf16 or fp16 and back.
    return torch.allclose(held.cpu().float(), values.float(), rtol=1e-2, atol=1e-6, equal_nan=True)
