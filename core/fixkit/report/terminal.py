"""Draws findings on a terminal or in a log file."""

import contextlib
import random
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from fixkit.common.text import printable
from fixkit.report.finding import Finding

_INDENT = 23
_STYLES = {"fixed": "green", "not_needed": "dim", "warning": "yellow", "stopped": "bold red"}


@contextlib.contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Importing rich draws from Python's generator, which a data set may be using."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@_preserve_random_state()
def print_findings(findings: Iterable[Finding], *, title: str, stderr: bool = True) -> None:
    """Print findings, by default to standard error. Their text is never read as markup."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=stderr, highlight=False, soft_wrap=True)
    _print(console, Text(f"\n{printable(title)}", style="bold"))
    for finding in findings:
        message = finding.message
        if finding.setting and finding.status != "not_needed":
            message += f" [{finding.setting}]"
        if finding.effect != "none":
            message += f" ({finding.effect})"
        lines = textwrap.wrap(
            printable(message),
            max(console.width - _INDENT, 30),
            break_long_words=False,
            break_on_hyphens=False,
        )
        fix = (f"{printable(finding.fix):10} ", "bold")
        status = (f"{finding.status:12}", _STYLES[finding.status])
        _print(console, Text.assemble(fix, status, ("\n" + " " * _INDENT).join(lines)))


@_preserve_random_state()
def print_paragraph(text: str, *, title: str) -> None:
    """Print a title and lines of text to standard error. Neither is read as markup."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, highlight=False, soft_wrap=True)
    _print(console, Text.assemble((f"\n{printable(title)}\n", "bold"), printable(text)))


def _print(console: Any, text: Any) -> None:
    """A log that is full, closed or in ASCII must not end the training."""
    console.on_broken_pipe = lambda: None  # rich would exit.
    with contextlib.suppress(OSError, ValueError):
        text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(text)
