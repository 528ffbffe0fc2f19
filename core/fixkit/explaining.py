"""Adds the cause that a plugin finds, and the remedy, to an error that leaves a run."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from fixkit.errors import FixkitError
from fixkit.faults import RAISE_VARIABLE

if TYPE_CHECKING:
    import pluggy

    from fixkit.report.finding import Finding
    from fixkit.run import Run

_EXPLAINED = "_fixkit_explained"


def explain(
    plugins: pluggy.PluginManager, error: BaseException, describe: Callable[[], Run]
) -> None:
    """Call ``fixkit_explain_error``, and put its findings in the report and on the error."""
    if not isinstance(error, Exception) or isinstance(error, FixkitError):
        return
    if getattr(error, _EXPLAINED, False):  # It may leave several calls, one inside another.
        return
    with _keeping_the_error():
        run = describe()
        findings: list[Finding] = []
        # One at a time, in pluggy's order, so that one that fails does not hide the rest.
        for impl in reversed(plugins.hook.fixkit_explain_error.get_hookimpls()):
            if findings and impl.trylast:
                break
            others = plugins.get_plugins() - {impl.plugin}
            with _keeping_the_error():
                hook = plugins.subset_hook_caller("fixkit_explain_error", others)
                findings += hook(run=run, error=error)
        if findings:
            vars(error)[_EXPLAINED] = True
            for finding in () if run.policy.observes else findings:
                add_note(error, finding.message)
            run.report.add_causes(*findings)


def add_note(error: BaseException, text: str) -> None:
    """Have ``text`` printed below the error's message, once. Type and traceback stay as they are.

    Python 3.10 prints no notes unless ``exceptiongroup`` is imported, so there a plain message is
    extended too. It stays one argument, as code that retries with a smaller batch expects.
    """
    note, notes = f"fixkit: {text}", getattr(error, "__notes__", [])
    if note in notes:
        return
    vars(error)["__notes__"] = [*notes, note]
    is_printed = "fixkit: " in "".join(traceback.format_exception_only(error)[1:])
    if not is_printed and error.args == (str(error),):
        error.args = (f"{error}\n{note}",)


@contextlib.contextmanager
def _keeping_the_error() -> Iterator[None]:
    """Drop an error of the block: the user must see the one that ended their run."""
    try:
        yield
    except Exception:
        if os.environ.get(RAISE_VARIABLE) == "1":
            raise
