"""Adds a breakdown of the memory to an out-of-memory error. It imports no torch at its top."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from fixkit.hookspecs import hookimpl
from fixkit.steps import StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

_OOM_MESSAGES = ("out of memory", "DefaultCPUAllocator", "CUBLAS_STATUS_ALLOC_FAILED")
_HEADING = "\n\nfixkit: "


class _OomWatcher(StepWatcher):
    fix = "plan"

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_error(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):  # Memory is short, and the first error must get out.
            if not isinstance(error, RuntimeError) or _HEADING in str(error):
                return
            message, *rest = error.args
            if any(sign in message for sign in _OOM_MESSAGES):
                from fixkit.commands.plan.oom import memory_breakdown

                # Code that retries with a smaller batch expects one argument, with torch's text.
                error.args = (message + _HEADING + memory_breakdown(self._run, error), *rest)


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher:
    """Wait for an out-of-memory error. Until then, do nothing."""
    return _OomWatcher(run)
