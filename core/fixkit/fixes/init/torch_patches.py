"""The patches of ``load_state_dict`` and ``to_empty``: ``fixkit run`` and ``fixkit.enable()``."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.common.distributed import is_initialized
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.modules import unwrapped_name
from fixkit.common.tensors import is_dtensor, is_plain
from fixkit.errors import FixkitError
from fixkit.faults import Attempt, safety_net
from fixkit.fixes.init import (
    broadcast,
    buffers,
    materialize,
    rules,
    shards,
    state,
    tied_weights,
    unmatched,
)
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.rules import Rules
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import (
    DevicePlacer,
    Submodule,
    TensorRef,
    by_tensor,
    model_device,
    replace_data,
    swap_parameter_data,
    tensor_refs,
)

# These pass assign=True as one step of a load that they finish themselves.
_LOADERS = {"accelerate", "diffusers", "peft", "torch", "transformers"}


def install(default_rules: Callable[[], Rules]) -> None:
    """Patch ``nn.Module``, once.

    ``default_rules`` are for a model that no run has yet, and are read only if a call needs help.
    """
    if rules.is_patched():
        return
    original_load, original_to_empty = nn.Module.load_state_dict, nn.Module.to_empty

    @functools.wraps(original_load)
    def load_state_dict(
        self: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        load = functools.partial(original_load, self, state_dict, strict, assign)
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if meta_replica.is_building() or not isinstance(state_dict, Mapping):
            return load()
        helped: Callable[[], Any] | None = None
        with net(self, "help with load_state_dict"):
            refs = [ref for ref in tensor_refs(self) if ref.persistent]
            if assign and caller in _LOADERS:
                for ref in (ref for ref in refs if ref.name in state_dict):
                    state.peek(ref).missed = False
            elif _needs_help(self, refs):
                given = rules.remembered(self) or default_rules()
                helped = _plan_load(self, load, refs, state_dict, assign, given)
        result = (helped or load)()
        if unmatched.may_have_missed(state_dict, result):
            with net(self, "the check of load_state_dict"):
                if (rules.remembered(self) or default_rules()).check_loads:
                    unmatched.record_state_dict(self, state_dict, result)
        return result

    @functools.wraps(original_to_empty)
    def to_empty(self: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        empty = functools.partial(original_to_empty, self, device=device, recurse=recurse)
        if meta_replica.is_building() or materialize.is_overridden(self):
            return empty()
        given = None
        with net(self, "help with to_empty"):
            refs = tensor_refs(self, recurse)
            loaded = any(map(state.loaded_by_fixkit, refs))
            if loaded or any(ref.tensor.is_meta for ref in refs):
                given = rules.remembered(self) or default_rules()
        if given is None:
            return empty()
        if given.policy.observes or not (loaded or given.repair):
            _empty_and_watch(self, empty, refs)
        else:
            _empty_and_refill(self, empty, refs, given)
        return self

    vars(load_state_dict)[rules.PATCH_MARK] = True
    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
    nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


def net(model: nn.Module, lost: str) -> contextlib.AbstractContextManager[Attempt]:
    """Keep a fault with the model, for the report of the run that will have it."""
    return safety_net(lambda finding: state.add_findings(model, [finding]), "init", lost)


def _needs_help(model: nn.Module, refs: Sequence[TensorRef]) -> bool:
    watched = (TensorState.EMPTY, TensorState.INITIALIZED, TensorState.LOADED)
    return any(ref.tensor.is_meta for ref in refs) or any(
        record.missed or record.state in watched for record in state.tensor_records(model)
    )


def _plan_load(
    model: nn.Module,
    load: Callable[[], Any],
    refs: Sequence[TensorRef],
    state_dict: Mapping[str, Any],
    assign: bool,
    given: Rules,
) -> Callable[[], Any]:
    """Return what to call in place of torch's ``load``. Changes nothing."""
    values = {unwrapped_name(str(key)): value for key, value in state_dict.items()}
    tensors = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
    named = [ref for ref in refs if ref.name in tensors and not tensors[ref.name].is_meta]
    into_meta = not assign and any(ref.tensor.is_meta for ref in refs)
    unsupported = Submodule.whole(model).unsupported_reason()
    # A trainer that shards the model initialises it if it is on meta, and so the run may work.
    may_work = is_initialized() or os.environ.get("WORLD_SIZE", "1") != "1"
    allowed = given.policy.allows("changed_result" if into_meta and may_work else "rescued")
    if (
        allowed
        and not (unsupported or any(ref.flat for ref in refs))  # FSDP1 has its own way.
        and not any(tensor.is_meta for tensor in tensors.values())  # They cannot be copied.
        and (given.load_into_meta or not into_meta)
        and any(ref.tensor.is_meta or state.is_emptied(ref) for ref in refs)
    ):
        return functools.partial(_load_and_repair, model, load, refs, assign, given)
    missed = {ref for ref in named if into_meta and ref.tensor.is_meta}

    def watch() -> Any:
        with net(model, "the check of load_state_dict"):
            if assign and given.repair:
                state.remember_ties(refs)
        result = load()
        for ref in named:
            record = state.record(ref)
            record.missed = (unsupported or True) if ref in missed else False
            if ref not in missed and record.state is TensorState.LOADED:
                record.state = TensorState.NORMAL  # The earlier load turns out not to matter.
        return result

    return watch


def _load_and_repair(
    model: nn.Module, load: Callable[[], Any], refs: Sequence[TensorRef], assign: bool, given: Rules
) -> Any:
    shards.reshard(model)
    tied_weights.forget_replaced(refs)
    state.remember_ties(refs)
    build_lost = tied_weights.build_lost_ties(tensor_refs(model))
    rebind = assign and given.repair and given.policy.allows("changed_result")
    # A module that the model holds twice is under two names too, but nothing unties it.
    groups = by_tensor(ref for ref in refs if ref.kind == "parameter")
    shared = [group for group in groups if len({(r.module, r.attr) for r in group}) > 1]
    with _sharding_full_tensors(refs):
        result = _materialize_and_load(model, load, refs, assign, rebind)
    with net(model, "restored ties and buffers"):
        if given.repair:
            if rebind and any(len(by_tensor(group)) == 1 for group in shared):
                state.add_findings(model, [tied_weights.kept("changed_result")])
            _repair(model, given, build_lost)
        if given.policy.allows("changed_result") or state.count(model, TensorState.LOADED):
            state.set_hf_initialized(model)
    return result


def _empty_and_watch(
    model: nn.Module, empty: Callable[[], object], refs: Sequence[TensorRef]
) -> None:
    """Run ``to_empty``, and only record the ties and buffers that it loses."""
    with net(model, "the check of to_empty"):
        state.remember_ties(refs)
    empty()
    with net(model, "the check of to_empty"):
        for ref in refs:
            if ref.kind == "non_persistent" and ref.is_plain and not ref.tensor.is_meta:
                state.stamp(ref, filled=False)


def _empty_and_refill(
    model: nn.Module, empty: Callable[[], object], refs: Sequence[TensorRef], given: Rules
) -> None:
    """Run ``to_empty``, but keep the weights that fixkit loaded and fill non-persistent buffers.

    Its memory is undefined, so any values will do, and whatever the script writes later wins.
    """
    state.remember_ties(refs)
    loaded = {ref.identity for ref in refs if state.loaded_by_fixkit(ref)}
    before = {
        ref: ref.local
        for ref in refs
        if not ref.tensor.is_meta and (not ref.persistent or ref.identity in loaded)
    }
    empty()
    device = next((ref.tensor.device for ref in refs if ref.kind != "attribute"), None)
    if device is None or device.type == "meta":
        return
    if loaded and not given.policy.allows("changed_result"):
        state.unset_hf_initialized(model)  # An init_weights() does what it would have done.
    replica = Replica(model)
    for ref in refs:
        values = before.pop(ref, None)
        if values is None and not ref.persistent and ref.is_plain:
            with net(model, "restored buffers"):
                values = replica.buffer_values(ref)
        if values is None:
            if ref.kind != "attribute":
                state.set_emptied(ref, TensorState.EMPTY)
        elif not ref.is_plain:  # It was sharded after it was loaded.
            ref.local.copy_(values)
        else:
            replace_data([ref], values.to(device))
            if ref.kind == "non_persistent":
                state.stamp(ref, filled=True)


@contextlib.contextmanager
def _sharding_full_tensors(refs: Sequence[TensorRef]) -> Iterator[None]:
    """Let a full tensor of a state dict go into a DTensor, which torch refuses."""

    def take_shard(ref: TensorRef, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
        full = state_dict.get(prefix + ref.attr)
        if isinstance(full, torch.Tensor) and _has_values(full) and full.shape == ref.shape:
            device = full.device if ref.tensor.is_meta else ref.tensor.device
            shard = torch.empty_like(ref.tensor, device=device, requires_grad=False)
            LazyTensor.of(ref.name, full).read_region(ref.region, shards.local_data(shard))
            state_dict[prefix + ref.attr] = shard
            broadcast.hold(ref, full)

    with contextlib.ExitStack() as hooks:
        for ref in (ref for ref in refs if is_dtensor(ref.tensor)):
            register: Any = ref.module._register_load_state_dict_pre_hook
            hooks.enter_context(register(functools.partial(take_shard, ref)))
        yield


def _materialize_and_load(
    model: nn.Module, load: Callable[[], Any], refs: Sequence[TensorRef], assign: bool, rebind: bool
) -> Any:
    """Run torch's load with every meta tensor materialized, and keep those that it wrote to.

    Watching for writes, not for keys, leaves renaming hooks, checks and errors to torch.
    """
    device, placer = model_device(model, refs), DevicePlacer(model)
    undo: list[tuple[list[TensorRef], torch.Tensor]] = []
    try:
        with torch.inference_mode(False):
            for group in by_tensor(ref for ref in refs if ref.tensor.is_meta and not assign):
                if not group[0].is_plain:
                    undo.append((group, placer.materialize(group)))
                    continue
                # Pages that are never written to are never resident.
                memory = torch.empty_like(group[0].tensor, device="cpu", requires_grad=False)
                undo.append((group, replace_data(group, memory)))
        before = {ref: (ref.tensor, _version(ref.tensor)) for ref in refs}
        result = load()
    except BaseException:
        for group, old in undo:
            replace_data(group, old)
        raise

    replaced = {ref for ref, (tensor, _) in before.items() if ref.tensor is not tensor}
    written = replaced | {ref for ref in refs if _version(ref.tensor) != before[ref][1]}
    with torch.inference_mode(False):
        for group, old in undo:
            if group[0] not in written:
                replace_data(group, old)
                continue
            state.record(group[0]).state = TensorState.LOADED
            if device.type != "cpu" and group[0].is_plain:
                replace_data(group, group[0].tensor.detach().to(device))
            if group[0].is_plain:
                broadcast.hold(group[0], group[0].tensor)
    materialized = {group[0] for group, _ in undo}
    for ref in written:
        if ref not in materialized and state.state_of(ref) is TensorState.LOADED:
            state.record(ref).state = TensorState.NORMAL  # The earlier load did not matter.
        state.set_filled(ref)
        if materialize.is_overridden(ref.module):
            state.record(ref).preserve = True
    if rebind:
        _rebind([(ref, before[ref][0]) for ref in refs if ref in replaced])
    with torch.inference_mode(False):
        shards.refresh(model)
    return result


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _rebind(replaced: Sequence[tuple[TensorRef, torch.Tensor]]) -> None:
    """Put back the parameter objects that ``assign=True`` replaced, with the assigned data."""
    done = set()
    for ref, old in replaced:
        new = ref.tensor
        local = shards.local_data(new) if is_dtensor(new) else new
        usable = is_dtensor(old) == is_dtensor(new) and _has_values(local)
        # Shards cannot be tied again later, so there the last values of a tied parameter win.
        is_first = id(old) not in done or is_dtensor(old)
        if isinstance(old, nn.Parameter) and is_first and usable and not new.is_inference():
            done.add(id(old))
            try:
                swap_parameter_data(old, new.detach(), ref.name)
            except FixkitError:  # Something else refers to it. torch's own result stands.
                continue
            ref.set(old)


def _has_values(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_meta


def _repair(model: nn.Module, given: Rules, build_lost: bool) -> None:
    if all(ref.tensor.is_meta for ref in tensor_refs(model) if ref.persistent):
        return
    replica = Replica(model)
    with torch.inference_mode(False), torch.no_grad():
        ties = tied_weights.restore_ties(model, replica, given.policy, True, build_lost)
        state.add_findings(model, ties + buffers.restore_buffers(model, replica, given.policy))
