"""Hooks of the collate fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.findings import Finding
from fixkit.hookspecs import CollateFn, hookimpl

if TYPE_CHECKING:
    from fixkit.run import Run


@hookimpl
def fixkit_wrap_collator(run: Run, collate_fn: CollateFn) -> CollateFn:
    """Put a guard around a loader's ``collate_fn``."""
    from fixkit.collate.facts import layers, read_facts
    from fixkit.collate.guard import Guard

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
    )
