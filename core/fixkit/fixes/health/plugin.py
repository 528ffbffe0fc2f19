"""Hooks of the health check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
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


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Explain the errors that no trainer sees."""
    return {"torch": _watch_uncaught_errors}


def _watch_uncaught_errors(torch: ModuleType) -> None:
    from fixkit.fixes.health.uncaught import install

    install()
