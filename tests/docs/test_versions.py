"""The table of supported versions is what fixkit doctor checks, and what the extras install."""

import re

from fixkit.commands.doctor.environment import _TORCH, is_supported
from fixkit.plugins import load_plugins
from tests.pages import text_of
from tests.processes import ROOT

ROWS = re.findall(r"^\| `(.+)` \| `(.+)` \| (.+) \|$", text_of("versions.md"), re.MULTILINE)
SUPPORTED = {name: versions for name, versions, _ in ROWS}


def test_the_table_is_doctors():
    answers = [_TORCH, *load_plugins().hook.fixkit_list_frameworks()]
    assert {name: v for answer in answers for name, v in answer.items()} == SUPPORTED


def test_every_pinned_release_is_supported_and_listed():
    pins = "\n".join(file.read_text() for file in (ROOT / "constraints").glob("*.txt"))
    for name, versions, tested in ROWS:
        for pin in re.findall(rf"^{name}(?:\[\w+\])?==(\S+)", pins, re.MULTILINE):
            assert is_supported(pin, versions)
            assert re.search(rf"\b{re.escape('.'.join(pin.split('.')[:2]))}\b", tested)


def test_an_extra_asks_for_no_more_than_the_table():
    asked = re.findall(r'"([\w-]+)(?:\[\w+\])?>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    for name, lowest in asked:
        if name in SUPPORTED:
            assert re.match(rf"[>=]={re.escape(lowest)}\b", SUPPORTED[name])
