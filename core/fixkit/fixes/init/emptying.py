"""``to_empty()``, watched: what had values keeps them, and what has none is marked."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.fixes.init import ledger, marks, parts, repair, shards, stored
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.slots import Slot, exchange, refill, slots_of

OVERRIDE = "to_empty"


def for_script(model: nn.Module, empty: Callable[[], object], slots: Sequence[Slot]) -> None:
    """Run ``to_empty``, but keep the weights that fixkit loaded and fill the computed buffers.

    Its memory is undefined, so any values will do, and whatever the script writes later wins.
    """
    ledger.remember_ties(slots)
    loaded = {slot.identity for slot in slots if ledger.was_loaded(slot)}
    before = {
        slot: slot.local
        for slot in slots
        if not slot.tensor.is_meta and (not slot.saved or slot.identity in loaded)
    }
    empty()
    device = next((s.tensor.device for s in slots if s.kind != "attribute"), None)
    if device is None or device.type == "meta":
        return
    blueprint = Blueprint(model)
    known, unknown = [], []
    for slot in slots:
        values = before.pop(slot, None)
        if slot.saved and values is None:
            ledger.record_of(slot.module).emptied.add(slot.attr)
            if slot.loadable:
                marks.mark(slot)
        elif not slot.whole:
            if values is not None:  # It was sharded after it was loaded.
                slot.local.copy_(values)
        elif values is not None or (values := blueprint.computed(slot)) is not None:
            exchange([slot], values.to(device))
            known += [] if slot.saved else [slot.name]
        elif slot.kind == "transient":
            unknown.append(slot.name)
    ledger.note(model, [repair.rebuilt(known, repair.SETTING)] if known else [])
    ledger.note(model, [repair.unchecked(unknown, repair.SETTING)] if unknown else [])


def watch(model: nn.Module, keep_ties: bool) -> None:
    """Until ``unwatch``, follow the framework's calls of ``to_empty`` on any part of ``model``."""
    for module in model.modules():
        vars(module).setdefault(OVERRIDE, functools.partial(_for_framework, module, keep_ties))


def unwatch(model: nn.Module) -> None:
    """Take off what ``watch`` put on."""
    for module in filter(is_watched, model.modules()):
        del vars(module)[OVERRIDE]
        hooks = module._load_state_dict_pre_hooks
        for key in [k for k, hook in hooks.items() if getattr(hook, "hook", None) is _on_load]:
            del hooks[key]


def is_watched(module: nn.Module) -> bool:
    """Whether the framework has yet to give this module's model its memory."""
    return getattr(vars(module).get(OVERRIDE), "func", None) is _for_framework


def put_back(slots: Sequence[Slot]) -> list[str]:
    """Undo what the framework's initialiser did to tensors with values. Name the saved ones."""
    restored = []
    for slot in slots:
        values = ledger.record_of(slot.module).rescued.pop(slot.attr, None)
        if values is None:
            continue
        if shards.is_dtensor(values) and slot.flat is None:
            slot.local.copy_(shards.local_of(values))
        elif shards.is_dtensor(values):  # Tensor parallelism came first, and FSDP1 flattened that.
            local, start = slot.local, slot.part.start or 0
            local.copy_(shards.local_of(values).flatten()[start : start + len(local)])
        else:
            parts.write(stored.of_tensor(slot.name, values), slot)
        restored += [slot.name] if slot.saved else []
    return restored


def _on_load(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """The ``to_empty`` was the script's own. What it then loads is newer than what was rescued."""
    rescued = ledger.record_of(module).rescued
    for attr in [attr for attr in rescued if prefix + attr in state]:
        del rescued[attr]


def _for_framework(
    module: nn.Module, keep_ties: bool, /, *, device: Any, recurse: bool = True
) -> nn.Module:
    slots = [slot for slot in slots_of(module, recurse) if slot.kind != "attribute"]
    old = {slot: slot.tensor for slot in slots}
    for slot in slots:
        record = ledger.record_of(slot.module)
        if slot.attr in record.valued and not slot.tensor.is_meta:
            if not record.rescued:
                register: Any = slot.module._register_load_state_dict_pre_hook
                register(_on_load, with_module=True)
            record.rescued.setdefault(slot.attr, slot.tensor.detach())
    type(module).to_empty(module, device=device, recurse=recurse)
    for slot, tensor in old.items():
        record = ledger.record_of(slot.module)
        tied = keep_ties and slot.attr in record.ties and isinstance(tensor, nn.Parameter)
        if tied and slot.whole and slot.tensor is not tensor:
            assert isinstance(tensor, nn.Parameter)
            with torch.no_grad():
                refill(tensor, slot.tensor.detach(), slot.name)
            slot.put(tensor)
        if slot.attr not in record.valued and slot.loadable:
            record.reinitialised.add(slot.attr)
            marks.mark(slot)
    return module
