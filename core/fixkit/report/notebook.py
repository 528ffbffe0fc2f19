"""Draws a report as a table in a notebook."""

import html
from collections.abc import Iterable

from fixkit.common.text import printable
from fixkit.report.finding import Finding

_COLUMNS = ("fix", "status", "effect", "message", "setting")
# MathJax would typeset what a user's text has between dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def to_html(findings: Iterable[Finding], paragraphs: Iterable[str]) -> str:
    """Return a table of the findings, and the paragraphs below it. All text is escaped."""
    rows = [_row("th", _COLUMNS)]
    rows += [_row("td", (getattr(finding, name) for name in _COLUMNS)) for finding in findings]
    below = (f'<pre style="white-space: pre-wrap">{_escaped(text)}</pre>' for text in paragraphs)
    return f'<div class="{_NO_MATH}"><table>{"".join(rows)}</table>{"".join(below)}</div>'


def _row(tag: str, cells: Iterable[str]) -> str:
    drawn = (f'<{tag} style="text-align: left">{_escaped(cell)}</{tag}>' for cell in cells)
    return f"<tr>{''.join(drawn)}</tr>"


def _escaped(text: str) -> str:
    # JupyterLab looks for pairs of dollar signs in the source, whatever the class.
    return html.escape(printable(text)).replace("$", "<span>&#36;</span>")
