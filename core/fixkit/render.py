"""Draws findings on a terminal or in a log file."""

from collections.abc import Iterable

from fixkit.findings import Finding

_STYLES = {"fixed": "green", "not_needed": "dim", "warning": "yellow", "stopped": "bold red"}


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_findings(findings: Iterable[Finding], *, title: str) -> None:
    """Print findings to standard error. Their text is never read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, min_width=9)
    table.add_column(no_wrap=True, min_width=10)
    table.add_column(overflow="fold")
    for finding in findings:
        message = Text(printable(finding.message))
        if finding.setting and finding.status != "not_needed":
            message.append(f" [{printable(finding.setting)}]", style="dim")
        status = Text(finding.status, style=_STYLES[finding.status])
        table.add_row(Text(printable(finding.fix), style="bold"), status, message)
    console = Console(stderr=True, highlight=False)
    console.print()
    console.print(Text(title, style="bold"))
    console.print(table)
