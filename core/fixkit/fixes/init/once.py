"""Loads ``init.weights`` into a run's model, and repairs what other loads left: each only once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.common.distributed import Groups, all_gather, raise_on_all_ranks
from fixkit.fixes.init import ledger, likeness, newcomers, repair, shards
from fixkit.fixes.init.blueprint import Blueprint
from fixkit.fixes.init.load import load
from fixkit.fixes.init.slots import is_plain, obstacle, slots_of
from fixkit.fixes.init.sources import name_of
from fixkit.report.finding import Finding, Status

if TYPE_CHECKING:
    from fixkit.run import Run

_LEFT = "weights left"
_HAS_WEIGHTS = Finding("init", "not_needed", "The model has its weights.", topic=_LEFT)
_loaded_for_training: set[str] = set()
_replaced: dict[str | int, set[int]] = {}
"""For each source that this process has loaded, the fingerprints of what it has overwritten."""


def load_once(run: Run, groups: Groups | None, just_materialized: bool) -> None:
    """Load ``init.weights`` unless the model has them, or may have been trained from them.

    Args:
        run: The run.
        groups: The ranks that are known to be making this call, or None for the model's own.
        just_materialized: Whether the values that the model has are the framework's initialiser's.
    """
    weights = run.config.init.weights
    if weights is None:
        return
    if run.materializes and not any(p.requires_grad for p in run.model.parameters()):
        return  # So far there may be only the teacher. The adapter calls again.
    origin = name_of(weights)
    groups = shards.groups_of(run.model) if groups is None else groups
    earlier = {record.source for record in ledger.records_in(run.model) if record.source}
    if not earlier:
        _offer(run, run.model, groups, just_materialized)
    elif not _offer_to_newcomers(run, groups, just_materialized) and origin not in earlier:
        seen = f"The model was already loaded from {min(earlier)}, and may have been trained since."
        done = f"Did not load {origin}. Call fixkit.load_weights to overwrite the weights."
        run.report.add(Finding("init", "warning", seen, done, "init.weights"))
    if run.training and not isinstance(weights, Mapping):
        _loaded_for_training.add(origin)


def _offer_to_newcomers(run: Run, groups: Groups, just_materialized: bool) -> bool:
    """Deal with the models that have joined since the load. Return whether one was due for it."""
    weights, offered = run.config.init.weights, False
    assert weights is not None
    for name, part in newcomers.find(run.model, weights, groups).items():
        if newcomers.is_due(part, run.model, groups):
            _offer(run, part, groups, just_materialized)
            offered = True
            continue
        _settle(part, name_of(weights))
        if likeness.compare(part, weights, (), groups).relation == "other":
            seen = f"{name} joined the model after init.weights was loaded, and has other values."
            done = "Left them. If it is meant to have the weights, call fixkit.load_weights on it."
            ledger.note(part, [Finding("init", "warning", seen, done, "init.weights")])
    return offered


def _offer(run: Run, model: nn.Module, groups: Groups, just_materialized: bool) -> None:
    """Load a model that is met for the first time. A script may have reloaded a trained one."""
    settings = run.config.init
    assert settings.weights is not None
    origin = name_of(settings.weights)
    key = id(settings.weights) if isinstance(settings.weights, Mapping) else origin
    like = likeness.compare(model, settings.weights, _replaced.get(key, ()), groups)
    # Where only a new head was trained, all that the source has is still the same.
    related = {"near": not like.known, "same": bool(settings.initialize)}.get(like.relation)
    if related and key in _replaced:
        seen = f"{origin} was loaded before, and this model's weights look trained from it."
        done = "Kept them. To start from that source again, call fixkit.load_weights."
        run.report.add(Finding("init", "warning", seen, done, "init.weights", topic=_LEFT))
        _settle(model, origin)
        return

    on_meta = any(parameter.is_meta for parameter in model.parameters())
    built_again = like.known and like.relation != "same"
    is_new = on_meta or just_materialized or built_again or run.resuming
    may_be_trained = not is_new and origin in _loaded_for_training
    seen = f"{origin} went into a model for training, and this one may be the result."
    idle = not (model.training and any(p.requires_grad for p in model.parameters()))
    beside = run.training is None and idle and origin in _replaced and like.relation == "other"
    if (may_be_trained and run.training is False) or (beside and not is_new):
        done = "Left its weights. They are loaded if it is trained."
        if beside:
            seen = f"{origin} went into another model, and this one is frozen or in eval mode."
            done = "Left its weights, as a teacher's. To replace them, call fixkit.load_weights."
        run.report.add(Finding("init", "warning", seen, done, "init.weights", topic=_LEFT))
        return

    # A reference model that was copied before the load is meant to have the weights too.
    copies = [other for _, other in run.companions if _is_copy(other, model)]
    _load(run, model, groups, just_materialized)
    for copy in copies:
        _load(run, copy, [], False)
    _replaced.setdefault(key, set()).add(like.fingerprint)
    if like.relation == "near":
        seen = f"The model had weights near those of {origin}: one was trained from the other."
    done = "It was overwritten. To go on from trained weights, unset init.weights."
    doubt = like.relation == "near" or (may_be_trained and run.training and like.relation != "same")
    overwritten = Finding("init", "warning", seen, done, "init.weights", topic=_LEFT)
    run.report.add(overwritten if doubt else _HAS_WEIGHTS)
    if copies:
        seen = "Another model of the run was a copy of this one."
        status: Status = "warning" if like.relation == "near" else "fixed"  # It may be a teacher.
        run.report.add(Finding("init", status, seen, "It got the weights too.", "init.weights"))


def _load(run: Run, model: nn.Module, groups: Groups, just_materialized: bool) -> None:
    settings = run.config.init
    assert settings.weights is not None
    if just_materialized and not shards.is_sharded(model):
        # The framework shards after it has read a checkpoint on rank 0, and sends from there.
        on_meta = any(parameter.is_meta for parameter in model.parameters())
        first_on_meta = next(iter(all_gather(groups, on_meta).values()))
        with raise_on_all_ranks(groups):
            if first_on_meta or not on_meta:
                ledger.note(model, load(model, settings.weights, None, settings.initialize, []))
    else:
        ledger.note(model, load(model, settings.weights, None, settings.initialize, groups))
    _settle(model, name_of(settings.weights))
    for module in model.modules():
        ledger.record_of(module).inspected = True


def _settle(model: nn.Module, origin: str) -> None:
    for module in model.modules():
        ledger.record_of(module).source = origin


def _is_copy(other: nn.Module, model: nn.Module) -> bool:
    ours, theirs = dict(model.named_parameters()), dict(other.named_parameters())
    return ours.keys() == theirs.keys() and all(
        is_plain(a)
        and is_plain(b)
        and (a.shape, a.is_meta) == (b.shape, b.is_meta)
        # Emptied memory can hold NaN.
        and (a.is_meta or a.detach().allclose(b.detach().to(a), rtol=0, atol=0, equal_nan=True))
        for a, b in ((ours[name], theirs[name]) for name in ours)
    )


def repair_once(model: nn.Module) -> None:
    """Restore the ties and buffers that the script's own load lost, or report them."""
    slots = slots_of(model)
    on_meta = [slot for slot in slots if slot.tensor.is_meta]
    inspected = all(ledger.record_of(slot.module).inspected for slot in slots)
    if (inspected and not on_meta) or obstacle(model) is not None:
        return
    # A healthy model's constructor is run again only if it is a transformers model.
    blueprint = Blueprint(model, plain=bool(on_meta))
    with torch.no_grad():
        ledger.note(model, repair.restore_ties(model, blueprint, after_load=False))
        if any(slot.saved and slot.tensor.is_meta for slot in on_meta):
            return
        ledger.note(model, repair.restore_buffers(model, blueprint))
        ledger.note(model, repair.inspect_buffers(model, blueprint))
    for slot in slots:
        ledger.record_of(slot.module).inspected = True
