"""Establishes, before the first step, that the weights that were meant to be loaded arrived."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.distributed import raise_on_all_ranks, union, world_groups
from fixkit.errors import FixkitError
from fixkit.fixes.init import emptying, ledger, marks, names, shards
from fixkit.fixes.init.repair import BUFFER_REMEDY
from fixkit.fixes.init.slots import Slot, by_tensor, slots_of
from fixkit.fixes.init.wording import listed, tensors
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

TOPIC = "arrival"
_VANISHED = re.compile(r"for (\S+): copying from a non-meta parameter")
_REMEDY = "Name the checkpoint in init.weights, or start the script with `fixkit run`."


def is_matrix(slot: Slot) -> bool:
    """Whether this is a parameter that starts random, unlike a bias or a norm's scale."""
    return slot.kind == "parameter" and len(slot.shape) > 1


def vanished(slots: Sequence[Slot]) -> list[str]:
    """Return the slots that an unpatched ``load_state_dict`` may have met on the meta device.

    Its only trace is torch's warning, which Python keeps in order to show it once. Reading it
    takes it away, so that it is not held against the next model.
    """
    shown = vars(nn.modules.module).get("__warningregistry__", {})
    keys = []
    for entry in list(shown):
        if isinstance(entry, tuple) and (found := _VANISHED.match(str(entry[0]))):
            keys.append(found[1])
            del shown[entry]
    with contextlib.suppress(FixkitError):  # The keys fit in two ways, so they show nothing.
        return list(names.match(keys, [slot.name for slot in slots], ""))
    return []


def expect(slots: Sequence[Slot], owed: Sequence[str], unwritten: Sequence[str]) -> list[Finding]:
    """Note what the ``owed`` tensors hold now, to see later whether a checkpoint replaced it."""
    for slot in slots:
        if slot.name in owed and is_matrix(slot) and marks.head(slot).any():
            ledger.record_of(slot.module).owed[slot.attr] = marks.head(slot).clone()
    if not (owed or unwritten):
        return []
    done = f"Training will stop unless a checkpoint or the script sets them first. {_REMEDY}"
    return [Finding("init", "warning", _seen(owed, unwritten), done, "init.weights", topic=TOPIC)]


def check(run: Run) -> None:
    """Raise ``FixkitError`` on every rank if training would start without its weights."""
    model, settings = run.model, run.config.init
    if shards.unfamiliar(model):  # The report says so already.
        return
    records = ledger.records_in(model)
    by_framework = any(record.awaited for record in records)
    groups = world_groups() if by_framework else shards.groups_of(model)
    if any(map(emptying.is_watched, model.modules())):
        raise FixkitError(
            "Training starts, and the init fix was not called again after the model got its "
            "memory, so its weights were not loaded. That is a fault of the framework's adapter."
        )
    if not (groups or by_framework or any(record.emptied for record in records)):
        return
    with raise_on_all_ranks(groups):
        shards.reshard(model)
        slots = [group[0] for group in by_tensor(slots_of(model))]
        owed = [slot.name for slot in slots if _is_still_owed(slot)]
        unwritten = [slot.name for slot in slots if settings.repair and is_unwritten(slot)]
    owed, unwritten = union(groups, owed), union(groups, unwritten)
    # A script that calls to_empty() itself may know that a part of the model is never used.
    if not by_framework and not {s.name for s in slots if is_matrix(s)} <= set(unwritten):
        unwritten = []
    if unwritten and not owed and not any(s.saved and s.name in unwritten for s in slots):
        raise FixkitError(
            f"{listed(unwritten)} has had no values since the model left the meta device, and no "
            f"checkpoint holds it. {BUFFER_REMEDY}"
        )
    if owed or unwritten:
        switch = "load_into_meta" if owed else "repair"
        raise FixkitError(
            f"The weights did not arrive. {_seen(owed, unwritten)} {_REMEDY} To train from "
            "scratch, load nothing and give the model an initialiser that sets every tensor. "
            f"`init.{switch}: false` turns this check off."
        )
    for record in records:
        record.owed.clear()
        record.reinitialised.clear()
    if by_framework:
        run.report.add(Finding("init", "not_needed", "The model has its weights.", topic=TOPIC))


def is_unwritten(slot: Slot) -> bool:
    """Whether this rank can see that nothing has written to a tensor since ``to_empty()``."""
    record = ledger.record_of(slot.module)
    emptied = slot.attr in record.emptied or slot.attr in record.reinitialised
    return emptied and slot.loadable and marks.is_marked(slot)


def _is_still_owed(slot: Slot) -> bool:
    then = ledger.record_of(slot.module).owed.get(slot.attr)
    return then is not None and torch.equal(then.to(marks.head(slot)), marks.head(slot))


def _seen(owed: Sequence[str], unwritten: Sequence[str]) -> str:
    lost = (
        f"load_state_dict met {listed(owed)} on the meta device, where it reports success and "
        "loads nothing."
    )
    junk = (
        f"Nothing has written to {tensors(len(unwritten))} since the model left the meta device: "
        f"{listed(unwritten)}."
    )
    hint = "A load_state_dict on the meta device reports success and loads nothing."
    return lost if owed else f"{junk} {hint}"
