"""The tutorial's package, installed, and what becomes of a plugin that does not load."""

import re
import sys

import pytest
from torch import nn

import fixkit
from tests.processes import ROOT, run

QUIET = {"report": False}


@pytest.mark.slow
def test_its_adapter_passes_the_suite_outside_our_tests(tutorial_site, tmp_path):
    (tmp_path / "test_loop.py").write_text((ROOT / "examples/tutorial/test_loop.py").read_text())
    result = run(sys.executable, "-m", "pytest", "-q", env={"PYTHONPATH": str(tutorial_site)})
    assert int(re.search(r"^(\d+) passed", result.stdout, re.MULTILINE)[1]) > 50


def test_its_section_is_unknown_until_it_is_installed():
    with pytest.raises(fixkit.ConfigError, match="freeze"):
        fixkit.load_config({"freeze": {"pattern": "*"}})


def test_its_section_is_read_like_ours(tutorial, tmp_path):
    (tmp_path / "fixkit.yaml").write_text("Freeze:\n  Pattern: bias\nreport: off")
    model = nn.Linear(2, 2)
    report = fixkit.apply(model)
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)
    found = [(each.status, each.setting) for each in report.findings if each.fix == "freeze"]
    assert found == [("fixed", "freeze.pattern")]
    with pytest.raises(fixkit.ConfigError, match=r"freeze\.pattern"):
        fixkit.load_config({"freeze": {"patern": "*"}})


@pytest.mark.parametrize("config", [{}, {"freeze": False}, {"freeze": None}])
def test_without_a_pattern_it_is_not_needed(tutorial, config):
    findings = fixkit.apply(nn.Linear(2, 2), {**QUIET, **config}).findings
    assert [each.status for each in findings if each.fix == "freeze"] == ["not_needed"]


@pytest.fixture(
    params=[
        "import a_package_that_is_absent",
        "raise SystemExit('no GPU')",
        "import fixkit\n@fixkit.hookimpl\ndef fixkit_fix_modle(run): pass",
    ],
    ids=["import", "exit", "misspelt hook"],
)
def broken(request, tmp_path, monkeypatch):
    info = tmp_path / "site" / "broken_fix-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: broken-fix\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[fixkit]\nbroken = broken_fix\n")
    (info.parent / "broken_fix.py").write_text(request.param)
    monkeypatch.syspath_prepend(info.parent)
    yield
    sys.modules.pop("broken_fix", None)


@pytest.mark.parametrize("config", [{}, {"broken": False}])
def test_a_plugin_that_does_not_load_is_named(broken, config):
    report = fixkit.apply(nn.Linear(2, 2), {**QUIET, **config})
    (finding,) = (each for each in report.findings if each.fix == "plugins")
    assert finding.status == "warning"
    assert "broken-fix" in finding.message


@pytest.mark.parametrize("section", [True, {"level": 2}])
def test_it_stops_a_run_whose_config_asks_for_it(broken, section):
    with pytest.raises(fixkit.FixkitError, match="asks for a plugin that did not load"):
        fixkit.apply(nn.Linear(2, 2), {"broken": section})
