"""``load_weights``: fills a meta or empty model from a checkpoint."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from fixkit.common.checkpoint import Source, source_name
from fixkit.common.checkpoint_files import HubRevision, is_hub_id
from fixkit.common.distributed import Groups, raise_on_all_ranks
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.modules import has_shards
from fixkit.common.text import plural
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards, state, tied_weights
from fixkit.fixes.init.load_plan import LoadPlan, make_plan, open_for
from fixkit.fixes.init.replica import first_rank_rng
from fixkit.fixes.init.tensor_refs import (
    DevicePlacer,
    Submodule,
    TensorRef,
    by_tensor,
    replace_data,
)
from fixkit.report.finding import Effect, Finding


def load_weights(
    model: nn.Module,
    source: Source,
    *,
    device: torch.device | str | int | None = None,
    initialize: Sequence[str] = (),
    revision: str | None = None,
) -> list[Finding]:
    """Fill ``model`` in place, and restore its ties and non-persistent buffers.

    Parameters keep their identity, dtype and ``requires_grad``, so an optimizer stays valid.
    For a sharded model every rank must call it. Each reads its shards, and all fail if one does.

    Args:
        model: A module on the meta device, after ``to_empty()``, or built as usual.
        source: A safetensors or torch file, a shard index, a folder, a hub id or a state dict.
        device: Where the model ends up. By default, materialized tensors stay where they are and
            the others join them, or go to torch's default device.
        initialize: Patterns, such as ``"score.*"``, for tensors that the source may lack. Those
            are set by the model's own initialiser.
        revision: The branch, tag or commit, where ``source`` is a hub id.

    Returns:
        What was seen and done. A ``warning`` names anything that was left out or not checked.

    Raises:
        FixkitError: The source is unreadable or does not fit. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise FixkitError(f"load_weights fills a torch.nn.Module, not a {type(model).__name__}.")
    if revision is not None:
        if not (isinstance(source, str) and is_hub_id(source, Path())):
            raise FixkitError(f"`revision` needs a hub id, which {source_name(source)} is not.")
        source = HubRevision(source, revision)
    patterns = [initialize] if isinstance(initialize, str) else initialize
    return load_into(Submodule.whole(model), source, patterns, device=device)


def load_into(
    part: Submodule,
    source: Source,
    initialize: Sequence[str],
    groups: Groups | None = None,
    device: torch.device | str | int | None = None,
) -> list[Finding]:
    """Do what ``load_weights`` says, with the ranks of ``groups``, or else the model's own."""
    model = part.root
    if (reason := shards.missing_private_api(model)) is not None:
        raise FixkitError(f"Cannot load weights into shards: {reason}. Load them before sharding.")
    shards.reshard(model)
    groups = shards.process_groups(model) if groups is None else groups
    shared_rng = first_rank_rng(groups if initialize else [])
    with torch.inference_mode(False), torch.no_grad():
        with raise_on_all_ranks(groups), shared_rng:
            if (reason := part.unsupported_reason()) is not None:
                raise FixkitError(
                    f"Cannot load weights into this model: {reason}. Load them before it is "
                    "sharded, quantised or offloaded, or with the library that did so."
                )
            placer = DevicePlacer(model, None if device is None else _checked_device(device))
            origin, refs = source_name(source), part.refs()
            was_empty = any(state.lacks_values(ref) for ref in refs if ref.persistent)
            stored = open_for(part, source)
            plan = make_plan(part, stored, origin, initialize)
        with raise_on_all_ranks(groups):
            _write(plan, refs, placer, {tensor.storage for tensor in stored.values()})
            shards.refresh(model)
    for group in [*(group for group, _ in plan.loads), *(group for group, _ in plan.computed)]:
        for ref in group:
            state.set_filled(ref)
    state.reset(part.module, state.TensorState.EMPTY)
    state.set_hf_initialized(part.module)
    findings = [_summary(part, plan, origin, was_empty), *plan.findings]
    return with_effect(findings, "rescued" if was_empty else "changed_result")


def with_effect(findings: Sequence[Finding], effect: Effect) -> list[Finding]:
    """Give each thing that a load did the effect of that load."""
    return [dataclasses.replace(f, effect=effect) if f.status == "fixed" else f for f in findings]


def _summary(part: Submodule, plan: LoadPlan, origin: str, was_empty: bool) -> Finding:
    subject = f"The model's {part.prefix[:-1]}" if part.prefix else "The model"
    seen = f"{subject} was {'on the meta device' if was_empty else 'already in memory'}."
    count = plural(len(plan.loads), "tensor")
    done = f"{'Loaded' if was_empty else 'Overwrote'} {count} from {origin}."
    if has_shards(part.module):
        done += " Each rank read its own shards."
    dtypes = {(stored.dtype, group[0].tensor.dtype) for group, stored in plan.loads}
    if casts := sorted(f"{old} to {new}" for old, new in dtypes if old != new):
        done += f" Cast {', '.join(casts).replace('torch.', '')}."
    return Finding("init", "fixed", seen, done, "init.weights")


def _checked_device(device: torch.device | str | int) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise FixkitError(
            f"Cannot load weights onto {device!r} ({error}). Name another."
        ) from error
    if found.type == "meta":
        raise FixkitError("The meta device holds no values. Name a real one, such as 'cpu'.")
    return found


def _write(
    plan: LoadPlan, refs: Sequence[TensorRef], placer: DevicePlacer, borrowed: set[int]
) -> None:
    """Carry out the plan. ``borrowed`` holds the storage addresses of the caller's tensors."""
    device = placer.device
    jobs = [*plan.loads, *((g, LazyTensor.of(g[0].name, values)) for g, values in plan.computed)]

    # Meta tensors go first: that is where memory can run out, and it can still be undone.
    undo = []
    later = [job for job in jobs if not job[0][0].tensor.is_meta]
    try:
        for group, stored in [job for job in jobs if job[0][0].tensor.is_meta]:
            first = by_tensor(group)[0]
            undo.append((first, placer.materialize(first)))
            first[0].copy_from(stored)
    except BaseException:
        for first, old in undo:
            replace_data(first, old)
        raise

    for group, stored in later:
        if group[0].is_plain and not _can_write_in_place(group[0], device, borrowed):
            placer.materialize(by_tensor(group)[0])
        # Through the tensor itself where possible, so that autograd knows of the change.
        out = group[0].tensor.detach() if group[0].is_plain else group[0].local
        stored.read_region(group[0].region, out)

    for group, _ in jobs:
        tied_weights.tie(group, group[0])
    if device is not None:
        for group in by_tensor(refs):
            if group[0].tensor.device != device:
                replace_data(group, group[0].tensor.detach().to(device))


def _can_write_in_place(ref: TensorRef, device: torch.device | None, borrowed: set[int]) -> bool:
    # Memory that is not the tensor's own, such as a mapped file, is replaced, not written to.
    tensor = ref.tensor
    storage = tensor.untyped_storage()
    own = storage.resizable() and storage.data_ptr() not in borrowed
    return own and ref.persistent and device in (None, tensor.device) and 0 not in tensor.stride()
