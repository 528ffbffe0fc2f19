"""Prints the output of a command."""

import textwrap

from fixkit.common.text import printable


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
