"""Checks that a model about to train has its weights."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common import key_matching
from fixkit.common.distributed import raise_on_all_ranks, union, world_groups
from fixkit.common.hooks import TransientHook, find_hook, remove_hooks
from fixkit.common.modules import has_shards, is_offloaded
from fixkit.common.text import listed, plural
from fixkit.errors import FixkitError
from fixkit.faults import safety_net
from fixkit.fixes.init import buffers, rules, shards, state
from fixkit.fixes.init.load_options import NO_OFFLOAD
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import TensorRef, distinct, tensor_refs
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

TOPIC = "arrival"
META_TOPIC = "on meta"
_META_LOAD_WARNING = re.compile(r"for (\S+): copying from a non-meta parameter")
_NO_OP = "A load_state_dict on the meta device reports success and loads nothing."
_OFFLOADED = f"device_map offloaded layers, and an adapter on them gets no memory. {NO_OFFLOAD}"


class _MetaGuard(TransientHook):
    """Stops a layer that is called with tensors on the meta device. Some would compute garbage."""

    fix = "init"

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy

    def __call__(self, module: nn.Module, args: object) -> None:
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            raise FixkitError(
                f"A {type(module).__name__} is called with its weights on the meta device. "
                f"{self._remedy}"
            )
        remove_hooks(module, _MetaGuard)


def check_values(run: Run) -> list[Finding]:
    """Report tensors without values. Raise ``FixkitError`` if the model has none to train."""
    model, fsdp = run.model, run.sharding == "fsdp"
    refs = tensor_refs(model)
    findings = []
    emptied = [r for r in refs if state.state_of(r) is TensorState.EMPTY and r.is_plain]
    names = listed(ref.name for ref in emptied if ref.persistent and state.is_unwritten(ref))
    if names and not run.resuming:
        seen = f"No load_state_dict reached {names} after to_empty()."
        done = "They are uninitialized unless the script sets them in another way."
        findings.append(Finding("init", "warning", seen, done, "init.repair", f"empty: {names}"))

    offloaded = {part for m in model.modules() if is_offloaded(m) for part in m.modules()}
    on_meta = [ref for ref in refs if ref.tensor.is_meta and ref.module not in offloaded]
    if attributes := [ref.name for ref in on_meta if ref.kind == "attribute"]:
        seen = f"Attributes are on the meta device and have no values: {listed(attributes)}."
        findings.append(Finding("init", "warning", seen, buffers.REMEDY, "init.repair"))
    on_meta = distinct(ref for ref in on_meta if ref.kind != "attribute")
    if not on_meta:
        return findings

    count, names = plural(len(on_meta), "tensor"), listed(ref.name for ref in on_meta)
    seen = f"The model has {count} on the meta device, with no values: {names}."
    # Rank 0 sends its weights only while the model is being sharded.
    if fsdp and run.rank != 0 and not has_shards(model):
        return [*findings, Finding("init", "not_needed", seen, "FSDP sends them from rank 0.")]
    if fsdp and run.resuming:
        done = "Left them for the checkpoint, which will not hold non-persistent buffers."
        return [*findings, Finding("init", "warning", seen, done, "init.weights")]
    remedy = _OFFLOADED if offloaded else _meta_remedy(run, on_meta)
    parameters = [ref for ref in refs if ref.kind == "parameter"]
    needed = [ref for ref in parameters if ref.tensor.requires_grad] or parameters
    if needed and all(ref.tensor.is_meta and ref.module not in offloaded for ref in needed):
        raise FixkitError(f"{seen} {remedy}")
    if not run.policy.observes:
        _guard({ref.module for ref in on_meta}, f"{seen} {remedy}")
    done = f"The run fails if it moves or reads them. {remedy}"
    return [*findings, Finding("init", "warning", seen, done, "init.weights", META_TOPIC)]


def _meta_remedy(run: Run, on_meta: Sequence[TensorRef]) -> str:
    if not any(ref.persistent for ref in on_meta):
        return f"No checkpoint holds such a buffer. {buffers.REMEDY}"
    if rules.is_patched() and not any(state.peek(ref).missed for ref in on_meta):
        return (
            "No load has covered them. Name the checkpoint in init.weights, and new tensors in "
            "init.initialize, or build them in memory."
        )
    if rules.is_patched() and run.config.init.load_into_meta:
        return f"{_NO_OP} {rules.load_remedy(run.policy)}"
    return (
        f"{_NO_OP} Name the checkpoint in init.weights, or call fixkit.load_weights(model, source) "
        "first."
    )


def _guard(modules: set[nn.Module], remedy: str) -> None:
    """Guard torch's own layers, which are certain to read their parameters when they are called."""
    for module in modules:
        is_torchs = type(module).__module__.startswith("torch.nn.")
        if is_torchs and "forward" not in vars(module) and find_hook(module, _MetaGuard) is None:
            module.register_forward_pre_hook(_MetaGuard(remedy))


def missed_loads(run: Run) -> list[Finding]:
    """Report the loads that met tensors on the meta device, and were left to do nothing."""
    if not run.config.init.load_into_meta or run.resuming:
        return []
    refs = [ref for ref in distinct(tensor_refs(run.model)) if state.peek(ref).missed]
    if not refs:
        return []
    seen = _missed(ref.name for ref in refs)
    if reasons := [why for ref in refs if isinstance(why := state.peek(ref).missed, str)]:
        done = (
            f"fixkit cannot fill them: {reasons[0]}. Load the weights before the model is sharded, "
            "quantised or offloaded, or after to_empty()."
        )
    else:
        done = rules.load_remedy(run.policy)
    return [Finding("init", "warning", seen, done, "init.load_into_meta", TOPIC)]


def missed_by_meta_load(refs: Sequence[TensorRef]) -> list[str]:
    """Return the names that a ``load_state_dict`` may have met on the meta device.

    Unpatched, its only trace is torch's warning, which Python keeps in order to show it once.
    Reading it takes it away, so that it is not held against the next model.
    """
    shown = vars(nn.modules.module).get("__warningregistry__", {})
    keys = []
    for entry in list(shown):
        if isinstance(entry, tuple) and (found := _META_LOAD_WARNING.match(str(entry[0]))):
            keys.append(found[1])
            del shown[entry]
    keys = list(dict.fromkeys([*keys, *(ref.name for ref in refs if state.peek(ref).missed)]))
    with contextlib.suppress(FixkitError):  # The keys fit in two ways, so they show nothing.
        return list(key_matching.match_keys(keys, [ref.name for ref in refs], ""))
    return []


def expect_load(
    run: Run, refs: Sequence[TensorRef], missed: Sequence[str], unwritten: Sequence[str]
) -> list[Finding]:
    """Record what the ``missed`` tensors hold, to see later whether a checkpoint replaced it."""
    for ref in refs:
        if ref.name in missed and ref.is_matrix and state.first_values(ref).any():
            state.record(ref).initial_values = state.first_values(ref).clone()
    for ref in refs:
        state.peek(ref).missed = False  # From here on, its values tell.
    if not (missed or unwritten):
        return []
    seen, remedy = _diagnosis(run, missed, unwritten)
    done = f"A checkpoint or the script must set them before training. {remedy}"
    return [Finding("init", "warning", seen, done, "init.weights", TOPIC)]


def check_loaded(run: Run) -> list[Finding]:
    """Raise ``FixkitError`` on every rank if materialized tensors have not had their weights."""
    model, settings = run.model, run.config.init
    by_framework = any(record.deferred for record in state.module_records(model))
    groups = world_groups() if by_framework else shards.process_groups(model)
    if not (groups or by_framework or state.count(model, TensorState.EMPTY)):
        return []
    refs: list[TensorRef] = []
    missed: list[str] = []
    unwritten: list[str] = []
    with raise_on_all_ranks(groups), safety_net(run.report.add, "init", "the check of its weights"):
        shards.reshard(model)
        refs = distinct(tensor_refs(model))
        missed = [ref.name for ref in refs if _has_initial_values(ref)]
        # Only the sentinel, which floats have, is certain enough to stop a run.
        floats = [ref for ref in refs if settings.repair and ref.tensor.is_floating_point()]
        unwritten = [ref.name for ref in floats if state.is_unwritten(ref)]
    missed, unwritten = union(groups, missed), union(groups, unwritten)
    # A script that calls to_empty() itself may know that a part of the model is never used.
    matrices = {ref.name for ref in refs if ref.is_matrix}
    if not by_framework and not (matrices and matrices <= set(unwritten)):
        unwritten = []
    # A buffer that no checkpoint holds may be a cache, which the model writes before it reads.
    caches = [ref.name for ref in refs if not ref.persistent and ref.name in unwritten]
    unwritten = [name for name in unwritten if name not in caches]
    seen, remedy = _diagnosis(run, missed, unwritten)
    if unwritten or (missed and run.policy.allows("changed_result")):
        key = "load_into_meta" if missed else "repair"
        raise FixkitError(f"{seen} {remedy} `init.{key}: false` turns this check off.")
    state.reset(model, TensorState.INITIALIZED)
    for record in state.tensor_records(model):
        record.initial_values = None
    if missed:
        done = f"The run trains from the initialiser's values. {remedy}"
        return [Finding("init", "warning", seen, done, "init.load_into_meta", TOPIC)]
    ready = Finding("init", "not_needed", "The model has its weights.", topic=TOPIC)
    return [ready, *buffers.unknown(caches)] if by_framework else []


def _has_initial_values(ref: TensorRef) -> bool:
    if (then := state.record(ref).initial_values) is None:
        return False
    now = state.first_values(ref)
    return torch.equal(then.to(now), now)


def _missed(names: Iterable[str]) -> str:
    return (
        f"load_state_dict met {listed(names)} on the meta device, where it reports success and "
        "loads nothing."
    )


def _diagnosis(run: Run, missed: Sequence[str], unwritten: Sequence[str]) -> tuple[str, str]:
    """Return what was seen of the tensors that lack their weights, and the remedy."""
    lost = "The weights were not loaded."
    if missed:
        return f"{lost} {_missed(missed)}", rules.load_remedy(run.policy)
    tensors = plural(len(unwritten), "tensor")
    seen = f"Nothing has written to {tensors} since the model left the meta device: "
    seen += f"{listed(unwritten)}."
    refs = distinct(tensor_refs(run.model))
    if any(
        ref.is_matrix and ref.name not in unwritten and not state.is_emptied(ref) for ref in refs
    ):
        return f"The model was loaded only in part. {seen}", (
            "No load covered them, and no initialiser sets them. Set them in their module's "
            "reset_parameters(), or add them to the checkpoint."
        )
    scratch = "To train from scratch, give the model an initialiser that sets every tensor."
    if rules.is_patched() and run.config.init.load_into_meta:
        return f"{lost} {seen}", f"No load covered them. Name one in init.weights. {scratch}"
    return f"{lost} {seen} {_NO_OP}", f"{rules.load_remedy(run.policy)} {scratch}"
