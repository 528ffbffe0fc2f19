"""Keeps a model packing for as long as it trains."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from fixkit.fixes.collate.packing.backbone import (
    SETTING,
    TOPIC,
    bypassed,
    start_packing,
    stop_packing,
)
from fixkit.report.finding import Finding
from fixkit.steps import StepWatcher

if TYPE_CHECKING:
    from fixkit.report.report import Report
    from fixkit.run import Run

asked_by_collator: weakref.WeakSet[Report] = weakref.WeakSet()
"""The runs, known by their reports, in which a loader has a ``Collator`` with ``pack=True``."""


def pack_if_asked(run: Run) -> None:
    """Start packing, if the config or a collator asks for it and the model will be trained."""
    settings = run.config.collate
    asked = settings.pack or run.report in asked_by_collator
    if settings.enabled and asked and run.training is not False:
        start_packing(run.model, run.report.relay())


class PackingWatcher(StepWatcher):
    """Says so if the steps go round the hooks, and takes those off at the end."""

    fix = "collate"

    def __init__(self, run: Run) -> None:
        self._model, self._report = run.model, run.report
        self._first = True

    def after_update(self) -> None:
        if self._first and bypassed(self._model):
            seen = "The step does not call the module in which samples would be packed."
            self._report.add(Finding("collate", "warning", seen, "Nothing is.", SETTING, TOPIC))
        self._first = False

    def close(self) -> None:
        stop_packing(self._model)
