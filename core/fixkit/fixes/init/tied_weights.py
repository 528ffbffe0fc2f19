"""Finds the parameters that are, or should be, one tensor, and ties them again."""

import contextlib
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import nn

from fixkit.common.modules import is_fsdp_managed
from fixkit.common.tensors import is_dtensor, view_key
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.init import shards, state
from fixkit.fixes.init.replica import Replica
from fixkit.fixes.init.state import TensorState
from fixkit.fixes.init.tensor_refs import (
    TensorRef,
    by_tensor,
    distinct,
    swap_parameter_data,
    tensor_refs,
)
from fixkit.report.finding import Effect, Finding
from fixkit.report.policy import Policy

DROPPED_MARK = "_fixkit_dropped"
"""Set, to the tie's effect, on a parameter that a restored tie has taken out of the model."""

_MAY_BE_MEANT = "The script may have untied them on purpose."


def tie_groups(
    refs: Sequence[TensorRef], declared: Iterable[Sequence[str]]
) -> list[list[TensorRef]]:
    """Group the persistent tensors that are one tensor now, or that ``declared`` ties by name."""
    saved = {ref.name: ref for ref in refs if ref.persistent}
    label = {name: ref.identity for name, ref in saved.items()}
    for names in declared:
        known = [name for name in names if name in saved]
        joined = {label[n] for n in known if saved[n].shape == saved[known[0]].shape}
        if len(joined) > 1:
            label |= {name: label[known[0]] for name in label if label[name] in joined}
    groups: dict[Hashable, list[TensorRef]] = {}
    for name, ref in saved.items():
        groups.setdefault(label[name], []).append(ref)
    label_of = {ref.identity: label[name] for name, ref in saved.items()}
    for ref in refs:  # A non-persistent alias of a persistent tensor follows it.
        if not ref.persistent and ref.identity in label_of:
            groups[label_of[ref.identity]].append(ref)
    return list(groups.values())


def can_tie(group: Sequence[TensorRef]) -> bool:
    """Whether one tensor can serve all names with no change to dtype, device or trainability."""
    tensors = [ref.tensor for ref in group]
    if len(distinct(group)) == 1:
        return True
    if not all(ref.is_plain for ref in group):
        # FSDP goes on gathering and reducing each parameter that it was given.
        managed = any(is_fsdp_managed(ref.module) for ref in group)
        if managed or not (all(map(is_dtensor, tensors)) and shards.same_layout(tensors)):
            return False
    kinds = {(type(tensor), tensor.dtype, tensor.requires_grad) for tensor in tensors}
    return len(kinds) == 1 and len({t.device for t in tensors if not t.is_meta}) <= 1


def tie(group: Sequence[TensorRef], kept: TensorRef) -> None:
    """Put the tensor of ``kept`` under every name of ``group``."""
    for aliases in by_tensor(group):
        dropped = aliases[0].tensor
        if aliases[0].identity == kept.identity:
            continue
        effect = "rescued" if state.lacks_values(aliases[0]) else "changed_result"
        for ref in aliases:
            ref.set(kept.tensor)
        # An optimizer may still hold the dropped one. As an alias it costs no memory, and shows
        # which parameter took its place. If it cannot become one, it is merely left behind.
        if isinstance(dropped, nn.Parameter) and kept.is_plain:
            with contextlib.suppress(FixkitError):
                swap_parameter_data(dropped, kept.tensor.detach(), aliases[0].name)
                vars(dropped)[DROPPED_MARK] = effect


def build_lost_ties(refs: Sequence[TensorRef]) -> bool:
    """Whether the model was built as by accelerate's ``init_empty_weights``, which unties weights.

    That leaves real buffers beside parameters on meta. ``torch.device("meta")`` keeps ties.
    """
    buffers = [ref for ref in refs if ref.kind in ("buffer", "non_persistent")]
    on_meta = any(ref.kind == "parameter" and ref.tensor.is_meta for ref in refs)
    return on_meta and bool(buffers) and not any(ref.tensor.is_meta for ref in buffers)


def forget_replaced(refs: Sequence[TensorRef]) -> None:
    """Forget a tie if the script has put a parameter of its own there since ``to_empty()``."""
    for ref in refs:
        record = state.peek(ref)
        if ref.is_plain and record.emptied_id not in (None, id(ref.tensor)):
            record.tie = None


def tie_before_sharding(
    groups: Iterable[Sequence[TensorRef]],
    optimizers: Sequence[torch.optim.Optimizer],
    policy: Policy,
    effect: Effect,
    proved: bool,
) -> list[Finding]:
    """Tie each group in which at most one tensor has values, also in the optimizers."""
    findings = []
    for group in groups:
        parts = distinct(group)
        materialized = [ref for ref in parts if not ref.tensor.is_meta]
        if len(parts) > 1 and len(materialized) <= 1 and can_tie(group):
            findings.append(_decide(group, policy, effect, proved))
            if findings[-1].status == "fixed":
                kept = (materialized or parts)[0]
                _merge_in_optimizers(optimizers, [ref.tensor for ref in parts], kept.tensor)
                tie(group, kept)
    return findings


def restore_ties(
    model: nn.Module, replica: Replica, policy: Policy, after_load: bool, build_lost: bool = False
) -> list[Finding]:
    """Tie again what a meta build, ``to_empty()`` or ``assign=True`` untied.

    Args:
        model: A model whose weights someone else loaded.
        replica: Its replica.
        policy: What may be done.
        after_load: Whether the weights were loaded just now. At any other time, two equal copies
            may be the user's wish, and are only reported.
        build_lost: What ``build_lost_ties`` said before the load.
    """
    refs = tensor_refs(model)
    known = state.known_ties(refs)
    findings = []
    for group in tie_groups(refs, [*known, *replica.ties()]):
        parts = distinct(group)
        if len(parts) == 1 or group[0].kind != "parameter":
            continue
        if not all(ref.is_plain for ref in group):
            findings.append(_sharded_separately(group))
            continue
        # A tensor that seems unwritten is dropped only for one that was loaded.
        loaded = any(state.state_of(ref) is not TensorState.EMPTY for ref in parts)
        filled = [r for r in parts if not (r.tensor.is_meta or (loaded and state.is_unwritten(r)))]
        if not filled:
            continue
        seen_tied = any({ref.name for ref in parts} <= set(tied) for tied in known)
        shared = len({view_key(ref.tensor) for ref in filled}) == 1
        same = shared or all(_equal(filled[0].tensor, ref.tensor) for ref in filled[1:])
        lacking = len(filled) < len(parts)
        if same and (shared or after_load) and can_tie(group):
            failing = lacking or any(state.state_of(ref) is TensorState.LOADED for ref in parts)
            effect: Effect = "rescued" if failing else "changed_result"
            proved = seen_tied or build_lost or (shared and not (lacking and after_load))
            findings.append(_decide(group, policy, effect, proved))
            if findings[-1].status == "fixed":
                tie(group, filled[0])
                for ref in group:
                    if state.state_of(ref) is TensorState.EMPTY:
                        state.set_filled(ref)
        elif same and can_tie(group):
            seen = f"Weights that the model's code ties are separate copies: {tie_name(group)}."
            done = "They will drift apart. If to_empty() untied them, call tie_weights()."
            topic = f"tie copied: {tie_name(group)}"
            findings.append(Finding("init", "warning", seen, done, "init.repair", topic))
        elif same or (after_load and loaded) or seen_tied:
            findings.append(left_untied(group, same, "init.repair"))
    for group in by_tensor(refs) if after_load else ():
        for ref in group if group[1:] else ():  # If they come apart now, the script did it.
            state.peek(ref).tie = None
    return findings


def _decide(group: Sequence[TensorRef], policy: Policy, effect: Effect, proved: bool) -> Finding:
    (finding,) = retied([tie_name(group)], effect)
    return policy.decide(finding, "tie them again", doubt="" if proved else _MAY_BE_MEANT)


def kept(effect: Effect) -> Finding:
    """Return the finding for ties that fixkit has kept from coming apart."""
    seen = "to_empty() or load_state_dict(assign=True) would have untied the model's tied weights."
    return Finding("init", "fixed", seen, "They stay tied.", "init.repair", "ties kept", effect)


def check_sharded_ties(model: nn.Module) -> list[Finding]:
    """Report the ties whose parts were sharded as separate parameters."""
    refs = tensor_refs(model)
    declared = [*state.known_ties(refs), *Replica(model, only_transformers=True).ties()]
    return [
        _sharded_separately(group)
        for group in tie_groups(refs, declared)
        if len(distinct(group)) > 1 and not all(ref.is_plain for ref in group)
    ]


def tie_name(group: Sequence[TensorRef]) -> str:
    """Return 'a = b', with one name for each distinct tensor."""
    return " = ".join(ref.name for ref in distinct(group))


def retied(names: Sequence[str], effect: Effect, setting: str = "init.repair") -> list[Finding]:
    """Return the finding for ties that were restored, if there are any."""
    seen, topic = f"Tied weights had come apart: {listed(names)}.", f"retied: {listed(names)}"
    finding = Finding("init", "fixed", seen, "Tied them again.", setting, topic, effect)
    return [finding] if names else []


def left_untied(group: Sequence[TensorRef], same_values: bool, setting: str) -> Finding:
    """Return the finding for a tie that cannot be restored without losing something."""
    if same_values and not all(ref.is_plain for ref in group):
        return _sharded_separately(group)
    difference = "dtype, device or requires_grad" if same_values else "their values"
    seen = f"The model's code ties {tie_name(group)}, but they differ in {difference}."
    topic = f"tie {'attributes' if same_values else 'values'} differ: {tie_name(group)}"
    return Finding("init", "warning", seen, "Left them separate.", setting, topic)


def _sharded_separately(group: Sequence[TensorRef]) -> Finding:
    seen = f"The model's code ties {tie_name(group)}, but they were sharded separately."
    done = "They will drift apart. Tie them before sharding, and keep both in one FSDP unit."
    return Finding("init", "warning", seen, done, "init.repair", f"tie sharded: {tie_name(group)}")


def _merge_in_optimizers(
    optimizers: Sequence[torch.optim.Optimizer], merged: Sequence[torch.Tensor], kept: torch.Tensor
) -> None:
    """Leave ``kept``, once, in the optimizers that hold any of the ``merged`` parameters."""
    lists = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    dropped = {id(tensor) for tensor in merged if tensor is not kept}
    for parameters in lists:
        for index in reversed([i for i, p in enumerate(parameters) if id(p) in dropped]):
            is_held = any(p is kept for some in lists for p in some)
            parameters[index : index + 1] = [] if is_held else [kept]


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other.to(one.device))
