"""Hooks of the init fix. This is an entry module, so torch is imported only inside them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from fixkit.findings import Finding
from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from torch import nn

    from fixkit.init.config import InitConfig
    from fixkit.run import Run

_LEFT = "weights left"
_HAS_WEIGHTS = Finding("init", "not_needed", "The model has its weights.", topic=_LEFT)
_loaded_for_training: set[str] = set()


@hookimpl
def fixkit_load_weights(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    from fixkit.init import checks, ledger

    _load_once(run)
    if run.config.init.repair:
        _repair_once(run)
    run.report.add(*_arrivals(run), *ledger.findings_in(run.model))
    findings = checks.check_values(run.model, run.sharding == "fsdp", run.rank, run.resuming)
    if run.config.init.check_optimizer and run.sharding in ("none", "ddp"):
        findings += checks.check_optimizers(run.model, run.optimizers)
    run.report.add(*findings or [Finding("init", "not_needed", "The model has its weights.")])


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Make ``load_state_dict`` work on the meta device."""
    return {"torch": _patch_torch}


def _patch_torch(torch: ModuleType) -> None:
    from fixkit.config.sources import load_config
    from fixkit.init import watch

    found: list[InitConfig] = []

    def settings() -> InitConfig:
        if not found:
            found.append(load_config().init)
        return found[0]

    watch.install(
        loading=lambda: settings().enabled and settings().load_into_meta,
        repairing=lambda: settings().enabled and settings().repair,
    )


def _load_once(run: Run) -> None:
    from fixkit.init import ledger
    from fixkit.init.load import load_weights
    from fixkit.init.sources import name_of

    settings = run.config.init
    if settings.weights is None:
        return
    origin = name_of(settings.weights)
    earlier = {record.source for record in ledger.records_in(run.model) if record.source}
    # A script may train a model, and then reload or copy the result.
    has_values = not any(parameter.is_meta for parameter in run.model.parameters())
    may_be_trained = has_values and origin in _loaded_for_training
    seen = f"{origin} went into a model for training, and this one may be the result."
    if not earlier and may_be_trained and run.training is False:
        done = "Left its weights. They are loaded if it is trained."
        run.report.add(Finding("init", "warning", seen, done, "init.weights", topic=_LEFT))
    elif not earlier:
        # A reference model that was copied before the load is meant to have the weights too.
        copies = [other for _, other in run.companions if _is_copy(other, run.model)]
        for model in (run.model, *copies):
            ledger.note(
                model, load_weights(model, settings.weights, initialize=settings.initialize)
            )
            for module in model.modules():
                record = ledger.record_of(module)
                record.source, record.inspected = origin, True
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


def _is_copy(other: nn.Module, model: nn.Module) -> bool:
    ours, theirs = dict(model.named_parameters()), dict(other.named_parameters())
    return ours.keys() == theirs.keys() and all(
        (a.shape, a.is_meta) == (b.shape, b.is_meta)
        # Emptied memory can hold NaN.
        and (a.is_meta or a.detach().allclose(b.detach().to(a), rtol=0, atol=0, equal_nan=True))
        for a, b in ((ours[name], theirs[name]) for name in ours)
    )


def _repair_once(run: Run) -> None:
    import torch

    from fixkit.init import ledger, repair
    from fixkit.init.blueprint import Blueprint
    from fixkit.init.slots import obstacle, slots_of

    model = run.model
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


def _arrivals(run: Run) -> list[Finding]:
    from fixkit.init import ledger
    from fixkit.init.wording import tensors

    count = sum(len(record.arrived) for record in ledger.records_in(run.model))
    if not count:
        return []
    seen = f"load_state_dict would have left {tensors(count)} on the meta device."
    done = "Gave them memory, so the weights arrived."
    return [Finding("init", "fixed", seen, done, "init.load_into_meta", topic="load_state_dict")]
