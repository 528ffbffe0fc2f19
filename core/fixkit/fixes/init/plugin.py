"""Hooks of the init fix. This is an entry module, so torch is imported only inside them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl

if TYPE_CHECKING:
    from fixkit.config.section import Section
    from fixkit.run import Run


@hookimpl
def fixkit_add_config() -> dict[str, type[Section]]:
    """Offer the section ``init``."""
    from fixkit.fixes.init.config import InitConfig

    return {"init": InitConfig}


@hookimpl
def fixkit_load_weights(run: Run) -> None:
    """Load ``init.weights`` once, repair what other loads left, and stop a model with no values."""
    from fixkit.fixes.init.job import give_weights

    give_weights(run)


@hookimpl
def fixkit_watch_steps(run: Run) -> None:
    """Stop a run whose weights did not arrive. By now, a checkpoint has had its chance."""
    from fixkit.fixes.init import arrival
    from fixkit.steps import stopping

    if run.config.init.enabled:
        with stopping(run.report, "init"):
            arrival.check(run)


@hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Make ``load_state_dict`` work on the meta device."""
    return {"torch": _patch_torch}


def _patch_torch(torch: ModuleType) -> None:
    from fixkit.config.load import load_config
    from fixkit.fixes.init import watch

    settings = functools.cache(lambda: load_config().init)
    watch.install(
        loading=lambda: settings().enabled and settings().load_into_meta,
        repairing=lambda: settings().enabled and settings().repair,
    )
