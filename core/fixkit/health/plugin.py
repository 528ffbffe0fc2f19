"""Hooks of the health check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.run import Run
    from fixkit.steps import StepWatcher


@hookimpl
def fixkit_check_health(run: Run) -> StepWatcher:
    """Stop a model that has no usable weights, and return the watcher of its steps."""
    from fixkit.health.watcher import HealthWatcher

    return HealthWatcher(run)
