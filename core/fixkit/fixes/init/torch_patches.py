"""The patches of ``load_state_dict`` and ``to_empty`` that ``fixkit run`` installs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.common.modules import is_offloaded, unwrapped_name
from fixkit.common.tensors import is_dtensor
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.init import broadcast, buffers, materialize, shards, state, tied_weights
from fixkit.fixes.init.checkpoint import LazyTensor
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import (
    DevicePlacer,
    Submodule,
    TensorRef,
    by_tensor,
    is_plain,
    model_device,
    replace_data,
    swap_parameter_data,
    tensor_refs,
)
from fixkit.report.finding import Finding

# These pass assign=True as one step of a load that they finish themselves.
_LOADERS = {"accelerate", "diffusers", "peft", "torch", "transformers"}


def install(load_into_meta: Callable[[], bool], repair: Callable[[], bool]) -> None:
    """Patch ``nn.Module``, once. The two settings are read only when a call needs help."""
    original_load, original_to_empty = nn.Module.load_state_dict, nn.Module.to_empty
    if hasattr(original_load, "_fixkit"):
        return

    @functools.wraps(original_load)
    def load_state_dict(
        self: nn.Module, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        load = functools.partial(original_load, self, state_dict, strict, assign)
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if (assign and caller in _LOADERS) or meta_replica.is_building():
            return load()
        refs = [ref for ref in tensor_refs(self) if ref.persistent]
        on_meta = any(ref.tensor.is_meta for ref in refs)
        emptied = state.count(self, TensorState.EMPTY, TensorState.INITIALIZED)
        if not (on_meta or emptied) or any(ref.flat for ref in refs):  # FSDP1 has its own way.
            return load()
        if (reason := Submodule.whole(self).unsupported_reason()) is not None:
            if on_meta and not assign and isinstance(state_dict, Mapping) and load_into_meta():
                _report_unloadable(self, refs, state_dict, reason)
            return load()
        if on_meta and not assign and not load_into_meta():
            return load()
        shards.reshard(self)
        state.remember_ties(refs)
        with _sharding_full_tensors(refs):
            result = _materialize_and_load(self, load, refs, assign, assign and repair())
        if repair():
            _repair(self)
        state.set_hf_initialized(self)
        return result

    @functools.wraps(original_to_empty)
    def to_empty(self: nn.Module, *, device: Any, recurse: bool = True) -> nn.Module:
        empty = functools.partial(original_to_empty, self, device=device, recurse=recurse)
        if meta_replica.is_building() or materialize.is_overridden(self):
            return empty()
        refs = tensor_refs(self, recurse)
        on_meta = any(ref.tensor.is_meta for ref in refs)
        if not (any(map(state.loaded_by_fixkit, refs)) or (on_meta and repair())):
            return empty()
        _empty_and_refill(self, empty, refs)
        return self

    vars(load_state_dict)["_fixkit"] = True
    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
    nn.Module.to_empty = to_empty  # type: ignore[method-assign, assignment]


def _empty_and_refill(
    model: nn.Module, empty: Callable[[], object], refs: Sequence[TensorRef]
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
    replica = Replica(model)
    known, unknown = [], []
    for ref in refs:
        values = before.pop(ref, None)
        if ref.persistent and values is None:
            state.set_emptied(ref, TensorState.EMPTY)
        elif not ref.is_plain:
            if values is not None:  # It was sharded after it was loaded.
                ref.local.copy_(values)
        elif values is not None or (values := replica.buffer_values(ref)) is not None:
            replace_data([ref], values.to(device))
            known += [] if ref.persistent else [ref.name]
        elif ref.kind == "non_persistent":
            unknown.append(ref.name)
    state.add_findings(model, buffers.recomputed(known) + buffers.unknown(unknown))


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
    for ref in written:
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


def _repair(model: nn.Module) -> None:
    all_meta = all(ref.tensor.is_meta for ref in tensor_refs(model) if ref.persistent)
    if all_meta or Submodule.whole(model).unsupported_reason() is not None:
        return
    replica = Replica(model)
    with torch.inference_mode(False), torch.no_grad():
        state.add_findings(model, tied_weights.restore_ties(model, replica, after_load=True))
        state.add_findings(model, buffers.restore_buffers(model, replica))


def _report_unloadable(
    model: nn.Module, refs: Sequence[TensorRef], state_dict: Mapping[str, Any], reason: str
) -> None:
    """Raise or warn if torch would load nothing into meta tensors that fixkit cannot fill."""
    values = {unwrapped_name(str(key)): value for key, value in state_dict.items()}
    lost = [
        ref.name
        for ref in refs
        if ref.tensor.is_meta
        if isinstance(value := values.get(ref.name), torch.Tensor) and not value.is_meta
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
    state.add_findings(model, [Finding("init", "warning", seen, done, "init.load_into_meta")])
