"""Hooks of the collate fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.hookspecs import CollateFn, hookimpl
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run
    from fixkit.steps import StepWatcher


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``collate``."""
    from fixkit.fixes.collate.config import CollateConfig

    return {"collate": CollateConfig}


@hookimpl
def fixkit_validate(run: Run) -> None:
    """Say that a bare module is not packed. A trainer that takes it later withdraws that."""
    settings = run.config.collate
    if settings.enabled and settings.pack and run.training is None and not run.name:
        seen = "Packing is on, but no trainer has this module."
        done = "In a loop of your own, use fixkit.Collator(pack=True)."
        run.report.add(Finding("collate", "warning", seen, done, "collate.pack", "packing"))


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher | None:
    """Pack the model's batches while it trains, if that is asked for."""
    from fixkit.fixes.collate.packing.watcher import PackingWatcher, pack_if_asked
    from fixkit.steps import stopping

    with stopping(run.report, "collate"):
        pack_if_asked(run)
    return PackingWatcher(run)


@hookimpl
def fixkit_wrap_collator(run: Run, collate_fn: CollateFn) -> CollateFn:
    """Put a guard around a loader's ``collate_fn``."""
    from fixkit.fixes.collate.collator import Collator
    from fixkit.fixes.collate.facts import layers, read_facts
    from fixkit.fixes.collate.guard import Guard
    from fixkit.fixes.collate.packing.watcher import asked_by_collator, pack_if_asked

    if any(isinstance(layer, Collator) and layer.pack for layer in layers(collate_fn)):
        asked_by_collator.add(run.report)
    pack_if_asked(run)
    if isinstance(collate_fn, Guard):
        collate_fn = collate_fn.collate_fn
    if any(isinstance(layer, Guard) for layer in layers(collate_fn)):
        return collate_fn

    facts = read_facts(run.tokenizer, run.model, collate_fn)
    if facts.eos_ids:
        seen = "The collator has stacked every batch so far and hidden no EOS."
    else:
        seen = (
            "The collator has stacked every batch so far. No EOS id is known, so none is checked."
        )
    run.report.add(Finding("collate", "not_needed", seen, setting="collate"))
    settings = run.config.collate
    return Guard(
        collate_fn,
        facts,
        run.report.relay(),
        pad_ragged=settings.pad_ragged,
        repeat_entries=settings.repeat_entries,
        restore_eos=settings.restore_eos,
        apply_masks=settings.apply_masks,
        single_bos=settings.single_bos,
        train_data=run.train_data if settings.require_targets else None,
    )
