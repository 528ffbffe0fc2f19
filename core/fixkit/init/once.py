"""Loads ``init.weights`` into a run's model, and repairs what other loads left: each only once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import nn

from fixkit.findings import Finding
from fixkit.init import ledger, ranks, repair, shards
from fixkit.init.blueprint import Blueprint
from fixkit.init.load import load
from fixkit.init.slots import is_plain, obstacle, slots_of
from fixkit.init.sources import name_of

if TYPE_CHECKING:
    from fixkit.run import Run

_LEFT = "weights left"
_HAS_WEIGHTS = Finding("init", "not_needed", "The model has its weights.", topic=_LEFT)
_loaded_for_training: set[str] = set()


def load_once(run: Run, groups: ranks.Groups | None, just_materialized: bool) -> None:
    """Load ``init.weights`` unless the model has them, or may have been trained from them.

    Args:
        run: The run.
        groups: The ranks that are known to be making this call, or None for the model's own.
        just_materialized: Whether the values that the model has are the framework's initialiser's.
    """
    settings = run.config.init
    if settings.weights is None:
        return
    origin = name_of(settings.weights)
    earlier = {record.source for record in ledger.records_in(run.model) if record.source}
    # A script may train a model, and then reload or copy the result.
    on_meta = any(parameter.is_meta for parameter in run.model.parameters())
    may_be_trained = not (on_meta or just_materialized) and origin in _loaded_for_training
    seen = f"{origin} went into a model for training, and this one may be the result."
    if not earlier and may_be_trained and run.training is False:
        done = "Left its weights. They are loaded if it is trained."
        run.report.add(Finding("init", "warning", seen, done, "init.weights", topic=_LEFT))
    elif not earlier:
        # A reference model that was copied before the load is meant to have the weights too.
        copies = [other for _, other in run.companions if _is_copy(other, run.model)]
        _load(run, run.model, groups, just_materialized)
        for model in copies:
            _load(run, model, [], False)
        done = "It was overwritten. To go on from trained weights, unset init.weights."
        overwritten = Finding("init", "warning", seen, done, "init.weights", topic=_LEFT)
        run.report.add(overwritten if may_be_trained and run.training else _HAS_WEIGHTS)
        if copies:
            seen = "Another model of the run was a copy of this one."
            run.report.add(
                Finding("init", "fixed", seen, "It got the weights too.", "init.weights")
            )
    elif origin not in earlier:
        seen = f"The model was already loaded from {min(earlier)}, and may have been trained since."
        done = f"Did not load {origin}. Call fixkit.load_weights to overwrite the weights."
        run.report.add(Finding("init", "warning", seen, done, "init.weights"))
    if run.training and not isinstance(settings.weights, Mapping):
        _loaded_for_training.add(origin)


def _load(run: Run, model: nn.Module, groups: ranks.Groups | None, just_materialized: bool) -> None:
    settings = run.config.init
    assert settings.weights is not None
    if just_materialized and not shards.is_sharded(model):
        # The framework shards after it has read a checkpoint on rank 0, and sends from there.
        on_meta = any(parameter.is_meta for parameter in model.parameters())
        first_on_meta = next(iter(ranks.gather(groups or [], on_meta).values()))
        with ranks.together(groups or []):
            if first_on_meta or not on_meta:
                ledger.note(model, load(model, settings.weights, None, settings.initialize, []))
    else:
        ledger.note(model, load(model, settings.weights, None, settings.initialize, groups))
    for module in model.modules():
        record = ledger.record_of(module)
        record.source, record.inspected = name_of(settings.weights), True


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
