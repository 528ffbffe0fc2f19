"""Adds a breakdown of the memory to an out-of-memory error. It imports no torch at its top."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

from fixkit.errors import is_out_of_memory
from fixkit.hookspecs import hookimpl
from fixkit.steps import StepWatcher

if TYPE_CHECKING:
    from fixkit.run import Run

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
            if is_out_of_memory(error):
                from fixkit.commands.plan.oom import memory_breakdown

                table = memory_breakdown(self._run, error)
                if self._run.policy.observes:  # The error must stay as it is.
                    print(f"fixkit: {table}", file=sys.stderr)
                else:  # Code that retries with a smaller batch expects one argument.
                    error.args = (message + _HEADING + table, *rest)


@hookimpl
def fixkit_watch_steps(run: Run) -> StepWatcher:
    """Wait for an out-of-memory error. Until then, do nothing."""
    return _OomWatcher(run)
