"""Reads the manual's pages, and runs their code."""

import re

from tests.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- (\S+) -->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text_of(name):
    return next(page for page in PAGES if page.name == name).read_text()


def blocks(name, language):
    """Return a page's blocks of code, but for those that quote a file."""
    found = _BLOCK.findall(text_of(name))
    return [code for file, kind, code in found if kind == language and not file]


def quotations(name):
    """Return each block that a comment marks as part of a file, with that file."""
    return [(ROOT / file, code) for file, _, code in _BLOCK.findall(text_of(name)) if file]


def run_block(name, index, **names):
    """Run a page's Python block with the names that it takes for granted, and return all names."""
    exec(compile(blocks(name, "python")[index], f"{name}, block {index}", "exec"), names)
    return names
