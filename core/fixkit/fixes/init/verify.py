"""Checks that a model about to train has its weights, and that its optimizer will update them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.distributed import raise_on_all_ranks, union, world_groups
from fixkit.common.modules import is_offloaded
from fixkit.common.optimizers import optimizer_params
from fixkit.common.text import listed, plural
from fixkit.errors import FixkitError
from fixkit.fixes.init import buffers, key_matching, shards, state
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import TensorRef, distinct, tensor_refs, view_key
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

TOPIC = "arrival"
_META_LOAD_WARNING = re.compile(r"for (\S+): copying from a non-meta parameter")
_REMEDY = "Name the checkpoint in init.weights, or start the script with `fixkit run`."


def check_values(model: nn.Module, fsdp: bool, rank: int, resuming: bool) -> list[Finding]:
    """Raise ``FixkitError`` if tensors are on the meta device and nothing will fill them."""
    refs = tensor_refs(model)
    findings = []
    emptied = [r for r in refs if state.state_of(r) is TensorState.EMPTY and r.is_plain]
    if not resuming and (names := listed(ref.name for ref in emptied if state.is_unwritten(ref))):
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
    if fsdp and rank != 0:
        return [*findings, Finding("init", "not_needed", seen, "FSDP sends them from rank 0.")]
    if fsdp and resuming:
        done = "Left them for the checkpoint, which will not hold non-persistent buffers."
        return [*findings, Finding("init", "warning", seen, done, "init.weights")]
    if not any(ref.persistent for ref in on_meta):
        raise FixkitError(f"{seen} No checkpoint holds such a buffer. {buffers.REMEDY}")
    raise FixkitError(
        f"{seen} A plain load_state_dict reports success there and loads nothing. Name the "
        "checkpoint in init.weights, or call fixkit.load_weights(model, source) first."
    )


def check_optimizers(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> list[Finding]:
    """Rebind what a restored tie replaced; raise if the optimizers hold discarded parameters."""
    own = {id(parameter): parameter for parameter in model.parameters()}
    held = {id(parameter): parameter for parameter in optimizer_params(optimizers)}
    stale = [parameter for key, parameter in held.items() if key not in own]
    if not stale:
        return []

    free = {view_key(p): p for key, p in own.items() if key not in held}
    successors = {id(p): new for p in stale if (new := free.pop(view_key(p), None)) is not None}
    disconnected = not successors and not held.keys() & own.keys()
    kinds = {(parameter.shape, parameter.dtype) for parameter in own.values()}
    # Tensors of another dtype may be master copies that the script keeps in step by itself.
    same_kinds = all((parameter.shape, parameter.dtype) in kinds for parameter in stale)
    if any(parameter.is_meta for parameter in stale) or (disconnected and same_kinds):
        raise FixkitError(
            "The optimizer holds parameters that are no longer the model's, so it would not train "
            "them. to_empty() and load_state_dict(assign=True) replace parameters. Build the "
            "optimizer after them, or load with fixkit.load_weights."
        )
    if disconnected:
        seen = "The optimizer holds none of the model's parameters."
        done = "Unless it holds master copies, build it again after loading the weights."
        return [Finding("init", "warning", seen, done, "init.check_optimizer")]
    if not successors:
        return []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [successors.get(id(old), old) for old in group["params"]]
        for old in [old for old in optimizer.state if id(old) in successors]:
            optimizer.state[successors[id(old)]] = optimizer.state.pop(old)
    seen = f"The optimizer held {plural(len(successors), 'tensor')} that the model had replaced."
    return [Finding("init", "fixed", seen, "Gave it the model's own.", "init.check_optimizer")]


def missed_by_meta_load(refs: Sequence[TensorRef]) -> list[str]:
    """Return the names that an unpatched ``load_state_dict`` may have met on the meta device.

    Its only trace is torch's warning, which Python keeps in order to show it once. Reading it
    takes it away, so that it is not held against the next model.
    """
    shown = vars(nn.modules.module).get("__warningregistry__", {})
    keys = []
    for entry in list(shown):
        if isinstance(entry, tuple) and (found := _META_LOAD_WARNING.match(str(entry[0]))):
            keys.append(found[1])
            del shown[entry]
    with contextlib.suppress(FixkitError):  # The keys fit in two ways, so they show nothing.
        return list(key_matching.match_keys(keys, [ref.name for ref in refs], ""))
    return []


def expect_load(
    refs: Sequence[TensorRef], missed: Sequence[str], unwritten: Sequence[str]
) -> list[Finding]:
    """Record what the ``missed`` tensors hold, to see later whether a checkpoint replaced it."""
    for ref in refs:
        if ref.name in missed and ref.is_matrix and state.first_values(ref).any():
            state.record(ref).initial_values = state.first_values(ref).clone()
    if not (missed or unwritten):
        return []
    done = f"Training will stop unless a checkpoint or the script sets them first. {_REMEDY}"
    return [Finding("init", "warning", _cause(missed, unwritten), done, "init.weights", TOPIC)]


def check_loaded(run: Run) -> list[Finding]:
    """Raise ``FixkitError`` on every rank if materialized tensors have not had their weights."""
    model, settings = run.model, run.config.init
    by_framework = any(record.deferred for record in state.module_records(model))
    groups = world_groups() if by_framework else shards.process_groups(model)
    if not (groups or by_framework or state.count(model, TensorState.EMPTY)):
        return []
    with raise_on_all_ranks(groups):
        shards.reshard(model)
        refs = distinct(tensor_refs(model))
        missed = [ref.name for ref in refs if _has_initial_values(ref)]
        # Only the sentinel, which floats have, is certain enough to stop a run.
        floats = [ref for ref in refs if settings.repair and ref.tensor.is_floating_point()]
        unwritten = [ref.name for ref in floats if state.is_unwritten(ref)]
    missed, unwritten = union(groups, missed), union(groups, unwritten)
    # A script that calls to_empty() itself may know that a part of the model is never used.
    if not by_framework and not {ref.name for ref in refs if ref.is_matrix} <= set(unwritten):
        unwritten = []
    if unwritten and not missed and not any(r.persistent and r.name in unwritten for r in refs):
        raise FixkitError(
            f"{listed(unwritten)} has had no values since the model left the meta device, and no "
            f"checkpoint holds it. {buffers.REMEDY}"
        )
    if missed or unwritten:
        raise FixkitError(
            f"The weights were not loaded. {_cause(missed, unwritten)} {_REMEDY} To train from "
            "scratch, load nothing and give the model an initialiser that sets every tensor. "
            f"`init.{'load_into_meta' if missed else 'repair'}: false` turns this check off."
        )
    state.reset(model, TensorState.INITIALIZED)
    for record in state.tensor_records(model):
        record.initial_values = None
    ready = Finding("init", "not_needed", "The model has its weights.", topic=TOPIC)
    return [ready] if by_framework else []


def _has_initial_values(ref: TensorRef) -> bool:
    if (then := state.record(ref).initial_values) is None:
        return False
    now = state.first_values(ref)
    return torch.equal(then.to(now), now)


def _cause(missed: Sequence[str], unwritten: Sequence[str]) -> str:
    if missed:
        return (
            f"load_state_dict met {listed(missed)} on the meta device, where it reports success "
            "and loads nothing."
        )
    return (
        f"Nothing has written to {plural(len(unwritten), 'tensor')} since the model left the meta "
        f"device: {listed(unwritten)}. A load_state_dict on the meta device reports success and "
        "loads nothing."
    )
