"""The references say what the code has, and every link leads somewhere."""

import dataclasses
import inspect
import re

import pytest

import fixkit
import fixkit.adapting
import fixkit.testing
from tests.docs import public_api
from tests.pages import PAGES, text_of
from tests.processes import ROOT


def spelt(default):
    return "none" if default in (None, ()) else f"`{str(default).lower()}`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_config_reference_has_every_key_with_its_default():
    rows = re.findall(
        r"^\| `(\w+\.\w+|mode|strict)` \| (\S+) \|", text_of("config.md"), re.MULTILINE
    )
    settings = public_api.settings().items()
    assert dict(rows) == {key: spelt(v) for key, v in settings if not key.endswith(".enabled")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_no_key_that_does_not_exist(page):
    sections = "|".join(fixkit.Config().model_dump().keys() - {"report", "tokenizer"})
    named = set(re.findall(rf"`((?:{sections})\.(?!py`|md`)\w+)[`:]", page.read_text()))
    assert named <= public_api.settings().keys()


def test_the_hook_reference_has_every_hook_with_its_arguments():
    rows = re.findall(r"^\| `(fixkit_\w+)\((.*)\)` \|", text_of("hooks.md"), re.MULTILINE)
    hooks = public_api.hooks().items()
    assert dict(rows) == {name: ", ".join(inspect.signature(f).parameters) for name, f in hooks}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("hooks.md", [field.name for field in dataclasses.fields(fixkit.Run)]),
        ("hooks.md", fixkit.adapting.__all__),
        ("plugins.md", fixkit.testing.__all__),
        ("plan.md", [each.opts[0] for each in public_api.commands()["plan"].params[1:]]),
    ],
    ids=["Run", "adapting", "testing", "plan"],
)
def test_a_page_has_all_that_it_lists(page, names):
    assert [name for name in names if not re.search(rf"`{name}\b", text_of(page))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    pages = [page.relative_to(ROOT) for page in PAGES[1:]]
    assert [page for page in pages if f"]({page})" not in text_of("README.md")] == []
