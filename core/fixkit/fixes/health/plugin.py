"""Hooks of the health check."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fixkit.faults import safety_net
from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run
    from fixkit.steps import StepWatcher


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``health``."""
    from fixkit.fixes.health.config import HealthConfig

    return {"health": HealthConfig}


@hookimpl
def fixkit_check_health(run: Run) -> StepWatcher | None:
    """Stop a model that has no weights, and return the watcher of its steps."""
    from fixkit.fixes.health.monitor import HealthWatcher

    with safety_net(run.report.add, HealthWatcher.fix, HealthWatcher.checks):
        return HealthWatcher(run)
    return None
