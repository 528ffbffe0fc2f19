"""The patches of ``load_state_dict`` and ``to_empty`` that ``fixkit run`` installs."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.findings import Finding
from fixkit.init import ledger, repair, twins
from fixkit.init.blueprint import Blueprint
from fixkit.init.slots import (
    Slot,
    by_tensor,
    exchange,
    home_device,
    is_offloaded,
    is_plain,
    obstacle,
    refill,
    slots_of,
)
from fixkit.init.wording import listed

# These pass assign=True as one step of a load that they finish themselves.
_LOADERS = {"accelerate", "diffusers", "peft", "torch", "transformers"}

Switch = Callable[[], bool]


def install(loading: Switch, repairing: Switch) -> None:
    """Patch ``nn.Module``, once. The switches are asked only when a call needs help."""
    stock_load, stock_to_empty = nn.Module.load_state_dict, nn.Module.to_empty
    if hasattr(stock_load, "_fixkit"):
        return

    @functools.wraps(stock_load)
    def load_state_dict(
        self: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        load = functools.partial(stock_load, self, state_dict, strict, assign)
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if (assign and caller in _LOADERS) or twins.is_building():
            return load()
        saved = [slot for slot in slots_of(self) if slot.saved]
        on_meta = any(slot.tensor.is_meta for slot in saved)
        if not on_meta and not any(record.emptied for record in ledger.records_in(self)):
            return load()
        if (reason := obstacle(self)) is not None:
            if on_meta and not assign and isinstance(state_dict, Mapping) and loading():
                _object(self, saved, state_dict, reason)
            return load()
        if on_meta and not assign and not loading():
            return load()
        ledger.remember_ties(saved)
        result = _load(load, saved, assign, assign and repairing())
        if repairing():
            _repair(self)
        repair.mark_initialised(self)
        return result

    @functools.wraps(stock_to_empty)
    def to_empty(self: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        empty = functools.partial(stock_to_empty, self, device=device, recurse=recurse)
        slots = slots_of(self, recurse)
        loaded = any(map(ledger.was_loaded, slots))
        on_meta = any(slot.tensor.is_meta for slot in slots)
        if twins.is_building() or not (loaded or (on_meta and repairing())):
            return empty()
        _empty(self, empty, slots)
        return self

    vars(load_state_dict)["_fixkit"] = True
    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
    nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


def _load(load: Callable[[], Any], saved: Sequence[Slot], assign: bool, rebind: bool) -> Any:
    """Run the stock load with memory behind every meta tensor, and keep what it wrote to.

    Watching for writes, not for keys, leaves renaming hooks, checks and errors to torch.
    """
    device = home_device(saved)
    lent: list[tuple[list[Slot], torch.Tensor]] = []
    try:
        with torch.inference_mode(False):
            for group in by_tensor(s for s in saved if s.tensor.is_meta and not assign):
                # Pages that are never written to are never resident.
                memory = torch.empty_like(group[0].tensor, device="cpu", requires_grad=False)
                lent.append((group, exchange(group, memory)))
        before = {slot: (slot.tensor, _version(slot.tensor)) for slot in saved}
        result = load()
    except BaseException:
        for group, old in lent:
            exchange(group, old)
        raise

    replaced = {slot for slot, (tensor, _) in before.items() if slot.tensor is not tensor}
    written = replaced | {s for s in saved if _version(s.tensor) != before[s][1]}
    with torch.inference_mode(False):
        for group, old in lent:
            if group[0] not in written:
                exchange(group, old)
                continue
            ledger.record_of(group[0].module).arrived.add(group[0].attr)
            if device.type != "cpu":
                exchange(group, group[0].tensor.detach().to(device))
    for slot in written:
        ledger.record_of(slot.module).emptied.discard(slot.attr)
    if rebind:
        _rebind([(slot, before[slot][0]) for slot in saved if slot in replaced])
    return result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _rebind(replaced: Sequence[tuple[Slot, torch.Tensor]]) -> None:
    """Put back the parameters that ``assign=True`` threw out, around the assigned memory."""
    done = set()
    for slot, old in replaced:
        new = slot.tensor
        if isinstance(old, nn.Parameter) and id(old) not in done and _is_whole(new):
            done.add(id(old))
            try:
                refill(old, new.detach(), slot.name)
            except FixkitError:  # Something pins it. The stock result stands.
                continue
            slot.put(old)


def _is_whole(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta and not tensor.is_inference()


def _repair(model: nn.Module) -> None:
    saved = [slot for slot in slots_of(model) if slot.saved]
    if obstacle(model) is not None or all(slot.tensor.is_meta for slot in saved):
        return
    blueprint = Blueprint(model)
    with torch.inference_mode(False), torch.no_grad():
        ledger.note(model, repair.restore_ties(model, blueprint, after_load=True))
        ledger.note(model, repair.restore_buffers(model, blueprint))


def _object(model: nn.Module, saved: Sequence[Slot], state: Mapping[str, Any], reason: str) -> None:
    """Speak up about values that would vanish into a model that we cannot load."""
    lost = [
        slot.name
        for slot in saved
        if slot.tensor.is_meta
        if isinstance(value := state.get(slot.name), torch.Tensor) and not value.is_meta
    ]
    if not lost:
        return
    seen = f"load_state_dict cannot fill {listed(lost)} on the meta device: {reason}."
    if not any(map(is_offloaded, model.modules())):
        raise FixkitError(
            f"{seen} Load the weights before the model is sharded or quantised, or call to_empty() "
            "first. `init.load_into_meta: false` turns this check off."
        )
    done = "They keep their old values. Load them before offloading."
    ledger.note(model, [Finding("init", "warning", seen, done, "init.load_into_meta")])


def _empty(model: nn.Module, empty: Callable[[], object], slots: Sequence[Slot]) -> None:
    """Run ``to_empty``, but keep the weights that fixkit loaded and fill the computed buffers.

    Its memory is undefined, so any values will do, and whatever the script writes later wins.
    """
    ledger.remember_ties(slots)
    before = {
        slot: slot.tensor.detach()
        for slot in slots
        if not slot.tensor.is_meta and (not slot.saved or ledger.was_loaded(slot))
    }
    empty()
    device = next((s.tensor.device for s in slots if s.kind != "attribute"), None)
    if device is None or device.type == "meta":
        return
    blueprint = Blueprint(model)
    known, unknown = [], []
    for slot in slots:
        values = before.pop(slot, None)
        if not is_plain(slot.tensor):
            if values is not None:  # It was sharded after it was loaded.
                with torch.no_grad():
                    slot.tensor.copy_(values)
        elif slot.saved and values is None:
            ledger.record_of(slot.module).emptied.add(slot.attr)
        elif values is not None or (values := blueprint.computed(slot)) is not None:
            exchange([slot], values.to(device))
            known += [] if slot.saved else [slot.name]
        elif slot.kind == "transient":
            unknown.append(slot.name)
    ledger.note(model, [repair.rebuilt(known, repair.SETTING)] if known else [])
    ledger.note(model, [repair.unchecked(unknown, repair.SETTING)] if unknown else [])
