"""The patches of ``load_state_dict`` and ``to_empty`` that ``fixkit run`` installs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.common.modules import is_offloaded
from fixkit.errors import FixkitError
from fixkit.fixes.init import emptying, handover, ledger, parts, repair, shards, stored
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.load import Homes
from fixkit.fixes.init.slots import (
    Slot,
    by_tensor,
    exchange,
    home_device,
    is_plain,
    obstacle,
    refill,
    slots_of,
)
from fixkit.fixes.init.wording import listed
from fixkit.report.finding import Finding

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
        if (assign and caller in _LOADERS) or meta_replica.is_building():
            return load()
        saved = [slot for slot in slots_of(self) if slot.saved]
        on_meta = any(slot.tensor.is_meta for slot in saved)
        emptied = any(record.emptied or record.reinitialised for record in ledger.records_in(self))
        if not (on_meta or emptied) or any(slot.flat for slot in saved):  # FSDP1 has its own way.
            return load()
        if (reason := obstacle(self)) is not None:
            if on_meta and not assign and isinstance(state_dict, Mapping) and loading():
                _object(self, saved, state_dict, reason)
            return load()
        if on_meta and not assign and not loading():
            return load()
        shards.reshard(self)
        ledger.remember_ties(saved)
        with _cutting_to_shards(saved):
            result = _load(self, load, saved, assign, assign and repairing())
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
        if meta_replica.is_building() or emptying.is_watched(self):
            return empty()
        if not (loaded or (on_meta and repairing())):
            return empty()
        emptying.for_script(self, empty, slots)
        return self

    vars(load_state_dict)["_fixkit"] = True
    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
    nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def _cutting_to_shards(saved: Sequence[Slot]) -> Iterator[None]:
    """Let a whole tensor of a state dict go into a DTensor, which torch refuses."""

    def cut(slot: Slot, state: dict[str, Any], prefix: str, *_: object) -> None:
        whole = state.get(prefix + slot.attr)
        if isinstance(whole, torch.Tensor) and _is_dense(whole) and whole.shape == slot.shape:
            device = whole.device if slot.tensor.is_meta else slot.tensor.device
            shard = torch.empty_like(slot.tensor, device=device, requires_grad=False)
            parts.read(stored.of_tensor(slot.name, whole), slot.part, shards.local_of(shard))
            state[prefix + slot.attr] = shard
            handover.hold(slot, whole)

    with contextlib.ExitStack() as hooks:
        for slot in (slot for slot in saved if shards.is_dtensor(slot.tensor)):
            register: Any = slot.module._register_load_state_dict_pre_hook
            hooks.enter_context(register(functools.partial(cut, slot)))
        yield


def _load(
    model: nn.Module, load: Callable[[], Any], saved: Sequence[Slot], assign: bool, rebind: bool
) -> Any:
    """Run the stock load with memory behind every meta tensor, and keep what it wrote to.

    Watching for writes, not for keys, leaves renaming hooks, checks and errors to torch.
    """
    device, homes = shards.compute_device(model) or home_device(saved), Homes(model, None)
    lent: list[tuple[list[Slot], torch.Tensor]] = []
    try:
        with torch.inference_mode(False):
            for group in by_tensor(s for s in saved if s.tensor.is_meta and not assign):
                if not group[0].whole:
                    lent.append((group, homes.give_memory(group)))
                    continue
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
            if device.type != "cpu" and group[0].whole:
                exchange(group, group[0].tensor.detach().to(device))
            if group[0].whole:
                handover.hold(group[0], group[0].tensor)
    for slot in written:
        record = ledger.record_of(slot.module)
        record.emptied.discard(slot.attr)
        record.reinitialised.discard(slot.attr)
        record.rescued.pop(slot.attr, None)
        if emptying.is_watched(slot.module):
            record.valued.add(slot.attr)
    if rebind:
        _rebind([(slot, before[slot][0]) for slot in saved if slot in replaced])
    with torch.inference_mode(False):
        shards.refresh(model)
    return result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _rebind(replaced: Sequence[tuple[Slot, torch.Tensor]]) -> None:
    """Put back the parameters that ``assign=True`` threw out, around the assigned memory."""
    done = set()
    for slot, old in replaced:
        new = slot.tensor
        alike = shards.is_dtensor(old) == shards.is_dtensor(new)
        # Shards cannot be tied again later, so there the last values of a tied parameter win.
        is_new = id(old) not in done or shards.is_dtensor(old)
        if isinstance(old, nn.Parameter) and is_new and alike and _has_values(new):
            done.add(id(old))
            try:
                refill(old, new.detach(), slot.name)
            except FixkitError:  # Something pins it. The stock result stands.
                continue
            slot.put(old)


def _has_values(tensor: torch.Tensor) -> bool:
    local = shards.local_of(tensor) if shards.is_dtensor(tensor) else tensor
    return _is_dense(local) and not tensor.is_inference()


def _is_dense(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta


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
    state = {shards.plain_name(str(key)): value for key, value in state.items()}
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
