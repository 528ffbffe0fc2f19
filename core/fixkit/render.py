"""Draws findings on a terminal or in a log file."""

import textwrap
from collections.abc import Iterable

from fixkit.findings import Finding

_INDENT = 23
_STYLES = {"fixed": "green", "not_needed": "dim", "warning": "yellow", "stopped": "bold red"}


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_findings(findings: Iterable[Finding], *, title: str, stderr: bool = True) -> None:
    """Print findings, by default to standard error. Their text is never read as markup."""
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=stderr, highlight=False, soft_wrap=True)
    console.print(Text(f"\n{printable(title)}", style="bold"))
    for finding in findings:
        message = finding.message
        if finding.setting and finding.status != "not_needed":
            message += f" [{finding.setting}]"
        lines = textwrap.wrap(
            printable(message),
            max(console.width - _INDENT, 30),
            break_long_words=False,
            break_on_hyphens=False,
        )
        fix = (f"{printable(finding.fix):10} ", "bold")
        status = (f"{finding.status:12}", _STYLES[finding.status])
        console.print(Text.assemble(fix, status, ("\n" + " " * _INDENT).join(lines)))


class Page:
    """A command's standard output: coloured on a terminal, plain in a file, never read as markup.

    Attributes:
        width: The number of columns.
        is_ascii: Whether the stream's encoding lacks block characters.
    """

    def __init__(self) -> None:
        from rich.console import Console

        self._console = Console(highlight=False, soft_wrap=True)
        self.width = self._console.width
        self.is_ascii = not self._console.encoding.startswith("utf")

    def line(self, *pieces: tuple[str, str]) -> None:
        """Print one line, given as pairs of text and style."""
        from rich.text import Text

        text = Text.assemble(*((self.shown(piece), style) for piece, style in pieces))
        text.rstrip()
        self._console.print(text)

    def heading(self, text: str) -> None:
        """Start a section."""
        self.line()
        self.paragraph(text, "bold")

    def shown(self, text: str) -> str:
        """Return ``text`` as ``line`` prints it: in one line, and in the stream's encoding."""
        encoding = self._console.encoding
        spelt = printable(text).replace("\n", "\\n")
        return spelt.encode(encoding, "backslashreplace").decode(encoding)

    @staticmethod
    def cells(text: str) -> int:
        """Return how many columns ``text`` takes."""
        from rich.cells import cell_len

        return cell_len(text)

    def paragraph(self, text: str, style: str = "", *, label: str = "") -> None:
        """Print wrapped text, with ``label`` in a margin of its own."""
        for line in self._wrap(text, len(label)):
            self.line((label, ""), (line, style))
            label = " " * len(label)

    def _wrap(self, text: str, margin: int) -> list[str]:
        """Return the lines of ``text`` beside a margin. Paths and options are not broken."""
        wrapper = textwrap.TextWrapper(
            max(self.width - margin, 30), break_long_words=False, break_on_hyphens=False
        )
        return [line for part in printable(text).split("\n") for line in wrapper.wrap(part)]
