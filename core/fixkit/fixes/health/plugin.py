"""Hooks of the health check."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from fixkit.faults import safety_net
from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.report.finding import Finding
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
def fixkit_explain_error(run: Run, error: BaseException) -> Finding | None:
    """Find the cause of an error that any framework can have."""
    from fixkit.fixes.health.causes import gradients, layers, loading, targets

    if not run.config.health.enabled:
        return None
    return (
        gradients.no_gradient(error, run.model)
        or gradients.bf16_under_a_scaler(error)
        or gradients.unused_by_ddp(error)
        or gradients.ready_twice(error, run.model)
        or targets.label_shape(error)
        or targets.label_dtype(error)
        or targets.label_device(error)
        or targets.label_range(error, run.model, run.datasets)
        or targets.regression_on_integers(error, run.model)
        or layers.layer_input(error, run.model)
        or layers.undecodable_ids(error)
        or loading.size_mismatch(error)
        or loading.key_prefix(error)
        or loading.optimizer_groups(error)
        or loading.optimizer_state(error, run.model)
    )


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Explain the errors that no trainer sees."""
    return {"torch": _watch_uncaught_errors}


def _watch_uncaught_errors(torch: ModuleType) -> None:
    from fixkit.fixes.health.uncaught import install

    install()
