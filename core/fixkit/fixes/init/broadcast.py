"""Sends what the script loaded on some ranks to those whose model stayed on the meta device."""

import functools
import os
from collections.abc import Sequence
from weakref import WeakKeyDictionary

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
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.text import plural
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards, state
from fixkit.fixes.init.tensor_refs import DevicePlacer, TensorRef, by_tensor, tensor_refs
from fixkit.report.finding import Effect, Finding

_full_tensors: WeakKeyDictionary[nn.Module, dict[str, torch.Tensor]] = WeakKeyDictionary()


def hold(ref: TensorRef, values: torch.Tensor) -> None:
    """Keep a loaded tensor in full, even once it is sharded, while another rank may need it."""
    if world_groups() or os.environ.get("WORLD_SIZE", "1") != "1":
        _full_tensors.setdefault(ref.module, {})[ref.attr] = values.detach()
        _release_at_first_step()


def update(refs: Sequence[TensorRef]) -> None:
    """Hold what these tensors have now. The script may have changed them since its load."""
    for ref in refs:
        if _held([ref]) is not None and ref.is_plain:
            _full_tensors[ref.module][ref.attr] = ref.tensor.detach()


def release(model: nn.Module) -> None:
    """Free what is held for ``model``."""
    for module in model.modules():
        _full_tensors.pop(module, None)


def fill_missing(model: nn.Module, groups: Groups, missing: Sequence[str], effect: Effect) -> None:
    """Broadcast each tensor that any rank is ``missing``, then free them. All ranks call it."""
    aliases = {group[0].name: group for group in by_tensor(tensor_refs(model))}
    held = {name: values for name, g in aliases.items() if (values := _held(g)) is not None}
    release(model)
    offers = all_gather(groups, {name: (tuple(t.shape), t.dtype) for name, t in held.items()})
    if not any(offers.values()):
        return
    wanted = set(union(groups, missing))
    senders = {name: rank for rank in reversed(offers) for name in offers[rank] if name in wanted}
    placer = DevicePlacer(model)
    for name, sender in senders.items():
        shape, dtype = offers[sender][name]
        with raise_on_all_ranks(groups):
            values = torch.empty(shape, dtype=dtype, device=collective_device())
            if sender == get_rank():
                values.copy_(held[name])
        distributed.broadcast(values.view(-1).view(torch.uint8), sender)
        with raise_on_all_ranks(groups):
            if name in missing:
                _receive(aliases[name], values, placer)
    shards.refresh(model)
    if senders:
        seen = f"load_state_dict gave {plural(len(senders), 'tensor')} to some ranks only."
        done = f"Sent them to the others from rank {min(senders.values())}."
        finding = Finding("init", "fixed", seen, done, "init.load_into_meta", effect=effect)
        state.add_findings(model, [finding])


def _held(group: Sequence[TensorRef]) -> torch.Tensor | None:
    found = (_full_tensors.get(ref.module, {}).get(ref.attr) for ref in group)
    return next((values for values in found if values is not None), None)


def _receive(group: list[TensorRef], values: torch.Tensor, placer: DevicePlacer) -> None:
    received = LazyTensor.of(group[0].name, values).resized_to(
        group[0].shape, group[0].tensor.dtype
    )
    if received.shape != group[0].shape:
        raise FixkitError(
            f"{received.key} was loaded on some ranks only, and has changed its shape since. "
            "Call load_state_dict on every rank."
        )
    if group[0].tensor.is_meta:
        placer.materialize(group)
    group[0].copy_from(received)
    for ref in group:
        state.record(ref).state = state.TensorState.LOADED


@functools.cache
def _release_at_first_step() -> None:
    # For a script with no trainer, where no hook of ours is ever called.
    register_optimizer_step_pre_hook(lambda *_: _full_tensors.clear())
