"""The calls before and after a framework's own ``to_empty()`` and initialiser. All ranks make both.

In between, each module's ``to_empty`` is overridden: a tensor that had values gets them back, and
any other gets a sentinel that shows whether the initialiser wrote to it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fixkit.common.checkpoint import source_name
from fixkit.common.distributed import all_gather, raise_on_all_ranks, union, world_groups
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.modules import has_shards
from fixkit.common.tensors import is_dtensor
from fixkit.common.text import listed, plural
from fixkit.fixes.init import broadcast, buffers, shards, state, tied_weights, verify
from fixkit.fixes.init.load_plan import make_plan, open_for
from fixkit.fixes.init.replica import Replica, first_rank_rng
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import (
    Submodule,
    TensorRef,
    by_tensor,
    distinct,
    replace_data,
    swap_parameter_data,
    tensor_refs,
)
from fixkit.report.finding import Effect, Finding

if TYPE_CHECKING:
    from fixkit.run import Run


def before_framework(run: Run, part: Submodule | None) -> bool:
    """Check the source and record what the model has. Return whether any rank is on meta.

    ``part`` is what ``init.weights`` will be loaded into, if anything.
    """
    model, settings, groups = run.model, run.config.init, world_groups()
    effect = _effect(part)
    allowed = run.policy.allows(effect)
    if not allowed:
        _unload(model)
    for module in state.module_records(model):
        module.meets_initializer = True
    if has_shards(model):  # Ranks that differ would now take different paths.
        shards.reshard(model)
        shards.refresh(model)
        missing = [ref.name for ref in tensor_refs(model) if ref.persistent and ref.tensor.is_meta]
        broadcast.fill_missing(model, groups, missing, effect if allowed else "rescued")
    with raise_on_all_ranks(groups), torch.no_grad():
        refs = tensor_refs(model)
        on_meta = [ref for ref in refs if ref.tensor.is_meta]
        if settings.repair and on_meta and not any(ref.persistent for ref in on_meta):
            state.add_findings(model, buffers.restore_buffers(model, Replica(model), run.policy))
    waiting = any(ref.tensor.is_meta and ref.kind != "attribute" for ref in refs)
    if not any(all_gather(groups, waiting).values()):
        return False

    with raise_on_all_ranks(groups), torch.no_grad():
        if not any(each.first_shape is not None for each in state.tensor_records(model)):
            _check_source_and_tie(run, part)
        state.remember_ties(refs)
        broadcast.update(refs)
        for ref in refs:
            state.module_record(ref.module).deferred = True
            record = state.record(ref)
            if record.first_shape is None:
                record.first_shape = tuple(ref.shape)
            if ref.tensor.is_meta:
                record.state = TensorState.META
            elif settings.repair or state.loaded_by_fixkit(ref):
                record.preserve = allowed or not ref.persistent or state.loaded_by_fixkit(ref)
        _add_overrides(model, effect if settings.repair and allowed else None)
    seen = "The model is on the meta device, and the framework will materialize it."
    run.report.add(Finding("init", "not_needed", seen, topic=verify.TOPIC))
    return True


def _effect(part: Submodule | None) -> Effect:
    """Without ``init.weights``, the framework's initialiser may well give a run that works."""
    return "changed_result" if part is None else "rescued"


def _unload(model: nn.Module) -> None:
    """Put back on the meta device what the patched ``load_state_dict`` took off it."""
    loaded = [
        group
        for group in by_tensor(tensor_refs(model))
        if group[0].is_plain and any(state.state_of(ref) is TensorState.LOADED for ref in group)
    ]
    for group in loaded:
        replace_data(group, torch.empty_like(group[0].tensor, device="meta", requires_grad=False))
        for ref in group:
            state.record(ref).state, state.record(ref).missed = TensorState.NORMAL, True
    if loaded:
        state.unset_hf_initialized(model)


def is_overridden(module: nn.Module) -> bool:
    """Whether this module's ``to_empty`` is the one that ``before_framework`` put on it."""
    return getattr(vars(module).get("to_empty"), "func", None) is _to_empty


def is_pending(model: nn.Module) -> bool:
    """Whether ``before_framework`` has been called for ``model``, and ``restore_values`` not."""
    return any(map(is_overridden, model.modules()))


def restore_values(run: Run, part: Submodule | None) -> None:
    """Restore the values that the model had, on any rank, before the framework's initialiser."""
    model, groups = run.model, world_groups()
    effect = _effect(part) if run.policy.allows(_effect(part)) else "rescued"
    with raise_on_all_ranks(groups), torch.no_grad():
        _remove_overrides(model)
        shards.reshard(model)
        refs = tensor_refs(model)
        if names := [ref.name for ref in refs if ref.persistent and _restore_backup(ref)]:
            state.add_findings(model, [_put_back(names, effect)])
        # What the initialiser computed for a buffer stands, unless the weights went back too.
        for ref in (ref for ref in refs if not ref.persistent and state.peek(ref).preserve):
            if names or state.is_unwritten(ref) or state.untouched_stamp(ref):
                _restore_backup(ref)
            state.set_filled(ref)
        if run.config.init.repair and (names := [r.name for r in refs if state.peek(r).lost]):
            lost = run.policy.decide(_put_back(names, "changed_result"), "put those back")
            state.add_findings(model, [lost])
        missing = [ref.name for ref in refs if ref.persistent and _is_initialized(ref)]
    broadcast.fill_missing(model, groups, missing, effect)


def _put_back(names: Sequence[str], effect: Effect) -> Finding:
    seen = f"The framework initialised {listed(names)}, which had their weights already."
    return Finding("init", "fixed", seen, "Put those back.", "init.repair", effect=effect)


def finish(run: Run) -> list[Finding]:
    """Set what the framework's initialiser skipped, and record what has yet to be loaded."""
    model, settings, groups = run.model, run.config.init, world_groups()
    with raise_on_all_ranks(groups):
        refs = distinct(tensor_refs(model))
        initialized = [ref for ref in refs if _is_initialized(ref)]
        missed = verify.missed_by_meta_load(initialized) if settings.load_into_meta else []
        skipped = [ref.name for ref in initialized if settings.repair and state.is_unwritten(ref)]
    # Where one rank had the weights, FSDP has sent them to the others.
    all_meta = all(all_gather(groups, any(ref.is_matrix for ref in initialized)).values())
    missed, skipped = union(groups, missed if all_meta else []), union(groups, skipped)
    shared_rng = first_rank_rng(groups if skipped else [])
    with raise_on_all_ranks(groups), torch.no_grad(), shared_rng:
        if settings.repair:
            skipped = _initialize_skipped(run, refs, skipped)
            state.add_findings(model, tied_weights.check_sharded_ties(model))
        state.reset(model, TensorState.META)
        for tensor in state.tensor_records(model):
            tensor.preserve, tensor.lost, tensor.first_shape = False, False, None
        for module in state.module_records(model):
            module.repaired = True
    seen = "The framework materialized the model."
    ready = Finding("init", "not_needed", seen, topic=verify.TOPIC)
    return verify.expect_load(run, refs, missed, skipped) or [ready]


def _check_source_and_tie(run: Run, part: Submodule | None) -> None:
    """Fail early on a source that does not fit. Restore ties now, as sharding makes it too late."""
    model, settings = run.model, run.config.init
    whole = Submodule.whole(model)
    if (part or whole).unsupported_reason() is not None:
        return
    tie = functools.partial(
        tied_weights.tie_before_sharding,
        optimizers=run.optimizers,
        policy=run.policy,
        effect=_effect(part),
    )
    if part is not None and not any(r.source for r in state.module_records(part.module)):
        source, origin = open_for(part, settings.source), source_name(settings.source)
        plan = make_plan(part, source, origin, settings.initialize, early=True)
        groups = [group for group, _ in plan.loads]
        state.add_findings(model, tie(groups, proved=True))
        if part == whole:
            return
    if settings.repair:
        groups = tied_weights.tie_groups(whole.refs(), Replica(model).ties())
        state.add_findings(model, tie(groups, proved=tied_weights.build_lost_ties(whole.refs())))


def _to_empty(
    module: nn.Module, keep_ties: Effect | None, /, *, device: Any, recurse: bool = True
) -> nn.Module:
    """Override one module's ``to_empty``. With an effect for ``keep_ties``, it keeps them."""
    old = {ref: ref.tensor for ref in tensor_refs(module, recurse) if ref.kind != "attribute"}
    for ref, tensor in old.items():
        record = state.record(ref)
        if record.preserve and record.backup is None and not tensor.is_meta:
            record.backup = tensor.detach()
        elif not record.preserve and not tensor.is_meta and record.state is TensorState.NORMAL:
            record.lost = ref.persistent
    type(module).to_empty(module, device=device, recurse=recurse)
    for ref, tensor in old.items():
        record = state.record(ref)
        untied = record.tie is not None and ref.is_plain and ref.tensor is not tensor
        if keep_ties and untied and isinstance(tensor, nn.Parameter):
            with torch.no_grad():
                swap_parameter_data(tensor, ref.tensor.detach(), ref.name)
            ref.set(tensor)
            state.add_findings(module, [tied_weights.kept(keep_ties)])
        if not (record.preserve and ref.persistent) and ref.loadable:
            state.set_emptied(ref, TensorState.INITIALIZED)
    return module


def _on_load(
    module: nn.Module, loaded: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *_: Any
) -> None:
    """The script has materialized it itself. What it loads is newer than any backup."""
    for ref in tensor_refs(module, recurse=False):
        takes_effect = not ref.tensor.is_meta or metadata.get("assign_to_params_buffers")
        if ref.persistent and prefix + ref.attr in loaded and takes_effect:
            state.set_filled(ref)


def _add_overrides(model: nn.Module, keep_ties: Effect | None) -> None:
    for module in model.modules():
        if "to_empty" not in vars(module):
            vars(module)["to_empty"] = functools.partial(_to_empty, module, keep_ties)
            register: Any = module._register_load_state_dict_pre_hook
            register(_on_load, with_module=True)


def _remove_overrides(model: nn.Module) -> None:
    for module in filter(is_overridden, model.modules()):
        del vars(module)["to_empty"]
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _on_load]:
            del hooks[key]


def _restore_backup(ref: TensorRef) -> bool:
    """Undo what the initialiser did to a tensor that had values. Return whether it had."""
    record = state.record(ref)
    values, record.backup = record.backup, None
    if values is None:
        return False
    if is_dtensor(values) and ref.flat is None:
        ref.local.copy_(shards.local_data(values))
    elif is_dtensor(values):  # Tensor parallelism came first, and FSDP1 flattened that.
        local, start = ref.local, ref.region.start or 0
        local.copy_(shards.local_data(values).flatten()[start : start + len(local)])
    else:
        ref.copy_from(LazyTensor.of(ref.name, values))
    return True


def _is_initialized(ref: TensorRef) -> bool:
    return state.state_of(ref) is TensorState.INITIALIZED


def _initialize_skipped(run: Run, refs: Sequence[TensorRef], skipped: Sequence[str]) -> list[str]:
    """Compute the buffers and set the vectors among ``skipped``. Return the names that remain."""
    # A matrix without values means that a load is missing, which an initialiser would hide.
    from_scratch = not any(ref.is_matrix and ref.name in skipped for ref in refs)
    model, replica = run.model, Replica(run.model)
    computed: list[str] = []
    vectors: list[str] = []
    unknown: list[str] = []
    for ref in refs:
        no_sentinel = _is_initialized(ref) and state.untouched_stamp(ref) is not None
        if not (no_sentinel or (ref.name in skipped and (from_scratch or not ref.persistent))):
            continue
        if (values := replica.initial_values(ref)) is None:
            unknown += [ref.name] if no_sentinel else []
            continue
        ref.copy_from(LazyTensor.of(ref.name, values))
        (vectors if ref.persistent else computed).append(ref.name)
    findings = buffers.recomputed(computed)
    if vectors:
        seen = f"The framework's initialiser skipped {plural(len(vectors), 'tensor')}"
        seen, done = f"{seen}: {listed(vectors)}.", "Set them with the model's."
        topic = f"initialiser skipped: {listed(vectors)}"
        findings.append(Finding("init", "fixed", seen, done, "init.repair", topic, "rescued"))
    findings += buffers.unknown(unknown) + buffers.restore_buffers(model, replica, run.policy)
    state.add_findings(model, findings)
    return [name for name in skipped if name not in {*computed, *vectors}]
