"""Hooks of the collate fix."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from fixkit.faults import safety_net
from fixkit.hookspecs import CollateFn, hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.report.report import Report
    from fixkit.run import Run
    from fixkit.steps import StepWatcher

_packing_collators: weakref.WeakSet[Report] = weakref.WeakSet()
"""The reports of the runs in which a loader has a ``Collator`` with ``pack=True``."""


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``collate``."""
    from fixkit.fixes.collate.config import CollateConfig

    return {"collate": CollateConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Warn that a bare module is not packed. The warning is replaced once a trainer packs it."""
    settings = run.config.collate
    if settings.enabled and settings.pack and run.training is None and not run.name:
        seen = "Packing is on, but no trainer has this module."
        done = "In a loop of your own, use fixkit.Collator(pack=True)."
        run.report.add(Finding("collate", "warning", seen, done, "collate.pack", "packing"))


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Pack the model's batches while it trains, if that is asked for."""
    from fixkit.fixes.collate.packing.model_hooks import PackingWatcher
    from fixkit.steps import stopping

    with stopping(run.report, "collate"):
        _pack_if_asked(run)
    return PackingWatcher(run.model, run.report.add)


@hookimpl(specname="fixkit_watch_steps")
def fixkit_watch_model_calls(run: Run) -> StepWatcher | None:
    """Check the labels that a step passes to the model. For its own loss, the guard does."""
    from fixkit.fixes.collate.labels.model_calls import watch_model_calls

    settings = run.config.collate
    is_wanted = settings.enabled and settings.check_labels and not run.own_loss
    return watch_model_calls(run) if is_wanted else None


@hookimpl(trylast=True)
def fixkit_explain_error(run: Run, error: BaseException) -> Finding | None:
    """Name the id, label or length that the model failed on, if no other cause was found."""
    from fixkit.fixes.collate.labels.model_calls import explain

    return explain(error) if run.config.collate.enabled else None


@hookimpl
def fixkit_wrap_collator(run: Run, collate_fn: CollateFn) -> CollateFn:
    """Put a guard around a loader's ``collate_fn``."""
    from fixkit.fixes.collate.collator import Collator
    from fixkit.fixes.collate.guard import Guard
    from fixkit.fixes.collate.model_info import nested_collators

    if any(isinstance(layer, Collator) and layer.pack for layer in nested_collators(collate_fn)):
        _packing_collators.add(run.report)
    _pack_if_asked(run)
    if isinstance(collate_fn, Guard):
        collate_fn = collate_fn.__wrapped__
    if any(isinstance(layer, Guard) for layer in nested_collators(collate_fn)):
        return collate_fn
    with safety_net(run.report.add, "collate", "the checks of its batches"):
        return _guarded(run, collate_fn)
    return collate_fn


def _guarded(run: Run, collate_fn: CollateFn) -> CollateFn:
    from fixkit.fixes.collate.guard import Guard, GuardedCall
    from fixkit.fixes.collate.labels.first_batches import FirstBatches
    from fixkit.fixes.collate.labels.repair import LabelRepair
    from fixkit.fixes.collate.model_info import read_model_info
    from fixkit.fixes.collate.own_loss import read_own_loss
    from fixkit.fixes.collate.reporting import NotifyOnce, TrainerContext
    from fixkit.fixes.collate.rescue import RescueSettings
    from fixkit.fixes.collate.shown_sample import ShownSample

    config, notify = run.config.collate, NotifyOnce(run.report.relay())
    info = read_model_info(run.tokenizer, run.model, collate_fn)
    own_loss = read_own_loss(run.model, info) if run.own_loss else None
    context = TrainerContext(notify, info, own_loss, config.single_bos)
    fill = {str(key): value for key, value in (config.fill or {}).items()}
    settings = RescueSettings(run.policy, config.pad_ragged, fill, run.runs_apart)
    seen = "The collator has stacked every batch so far."
    run.report.add(Finding("collate", "not_needed", seen, setting="collate"))
    labels = LabelRepair.of(run, info, notify, collate_fn)
    show = None
    if config.show_sample and run.training is not False:
        show = ShownSample(run.tokenizer, info, notify, training=run.train_data is not None)
    first = FirstBatches.of(run, info, notify, collate_fn, own_loss=own_loss is not None)
    return Guard(GuardedCall(collate_fn, context, settings, labels, show, first))


def _pack_if_asked(run: Run) -> None:
    """Start packing, if the config or a collator asks for it and the model will be trained."""
    from fixkit.fixes.collate.packing.model_hooks import start_packing

    settings = run.config.collate
    # Under `mode: observe` such a collator packs its batches itself, as it does without fixkit.
    asked = settings.pack or (run.report in _packing_collators and not run.policy.observes)
    if settings.enabled and asked and run.training is not False:
        start_packing(run.model, run.report.relay(), run.policy)
