"""Sends what the script loaded on some ranks to those whose model stayed on the meta device."""

import functools
import os
from collections.abc import Sequence
from weakref import WeakSet

import torch
from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fixkit.common.distributed import (
    Groups,
    all_gather,
    collective_device,
    get_rank,
    raise_on_all_ranks,
    union,
    world_groups,
)
from fixkit.errors import FixkitError
from fixkit.fixes.init import ledger, load, parts, shards, stored
from fixkit.fixes.init.slots import Slot, by_tensor, slots_of
from fixkit.fixes.init.wording import tensors
from fixkit.report.finding import Finding

_holders: WeakSet[nn.Module] = WeakSet()


def hold(slot: Slot, values: torch.Tensor) -> None:
    """Keep the whole of a loaded tensor, which sharding would cut, while another rank may ask."""
    if world_groups() or os.environ.get("WORLD_SIZE", "1") != "1":
        ledger.record_of(slot.module).held[slot.attr] = values.detach()
        _holders.add(slot.module)
        _release_at_first_step()


def release(model: nn.Module) -> None:
    """Free what is held for ``model``."""
    for record in ledger.records_in(model):
        record.held.clear()


def hand_over(model: nn.Module, groups: Groups, lacking: Sequence[str]) -> list[Finding]:
    """Fill the tensors that ranks are ``lacking``, one at a time. Every rank must call it."""
    families = {group[0].name: group for group in by_tensor(slots_of(model))}
    held = {name: values for name, g in families.items() if (values := _held(g)) is not None}
    offer = {name: (tuple(values.shape), values.dtype) for name, values in held.items()}
    offers = all_gather(groups, offer)
    if not any(offers.values()):
        return []
    wanted = set(union(groups, lacking))
    senders = {name: rank for rank in reversed(offers) for name in offers[rank] if name in wanted}
    homes = load.Homes(model, None)
    for name, sender in senders.items():
        shape, dtype = offers[sender][name]
        with raise_on_all_ranks(groups):
            values = torch.empty(shape, dtype=dtype, device=collective_device())
            if sender == get_rank():
                values.copy_(held[name])
        distributed.broadcast(values.view(-1).view(torch.uint8), sender)
        with raise_on_all_ranks(groups):
            if name in lacking:
                _receive(families[name], values, homes)
    shards.refresh(model)
    if not senders:
        return []
    seen = f"load_state_dict gave {tensors(len(senders))} to some ranks only."
    done = f"Sent them to the others from rank {min(senders.values())}."
    return [Finding("init", "fixed", seen, done, "init.load_into_meta")]


def _held(group: Sequence[Slot]) -> torch.Tensor | None:
    found = (ledger.record_of(slot.module).held.get(slot.attr) for slot in group)
    return next((values for values in found if values is not None), None)


def _receive(group: list[Slot], values: torch.Tensor, homes: load.Homes) -> None:
    entry = parts.grown(stored.of_tensor(group[0].name, values), group[0])
    if entry.shape != group[0].shape:
        raise FixkitError(
            f"{entry.key} was loaded on some ranks only, and has changed its shape since. "
            "Call load_state_dict on every rank."
        )
    if group[0].tensor.is_meta:
        homes.give_memory(group)
    parts.write(entry, group[0])
    for slot in group:
        record = ledger.record_of(slot.module)
        record.arrived.add(slot.attr)
        record.reinitialised.discard(slot.attr)


@functools.cache
def _release_at_first_step() -> None:
    # For a script with no trainer, where no hook of ours is ever called.
    def release_all(*_: object) -> None:
        while _holders:
            ledger.record_of(_holders.pop()).held.clear()

    register_optimizer_step_pre_hook(release_all)
