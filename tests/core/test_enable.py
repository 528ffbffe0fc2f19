"""``fixkit.enable`` patches classes for good, so each test has a process of its own."""

import sys

import pytest

from tests.processes import run

pytestmark = pytest.mark.slow

CONFIGS = """
import os, subprocess, sys, fixkit
before = dict(os.environ), list(sys.meta_path)
fixkit.enable
try:
    fixkit.enable({"los": False})
except fixkit.ConfigError:
    assert (dict(os.environ), sys.meta_path) == before

SHOW = "c = fixkit.load_config(); print(c.loss.chunk_tokens, *fixkit.Policy.of(c).forced)"
def show():
    exec(SHOW)
    sys.stdout.flush()
    subprocess.run([sys.executable, "-c", "import fixkit; " + SHOW], cwd="/", check=True)

fixkit.enable({"loss": {"chunk_tokens": 1}, "health": False, "report": {"path": "report.json"}})
show()
fixkit.enable(fixkit.Config(loss={"chunk_tokens": 2}, init={"repair": True}))
fixkit.enable()
show()
fixkit.enable("three.yaml")
show()
assert "torch" not in sys.modules
"""


def test_a_later_config_replaces_the_earlier_here_and_in_children(tmp_path):
    (tmp_path / "three.yaml").write_text("loss: {chunk_tokens: 3}")
    (tmp_path / "temp").mkdir()
    result = run(sys.executable, "-c", CONFIGS, env={"TMPDIR": str(tmp_path / "temp")})
    assert result.stdout.splitlines() == ["1", "1", "2 init.repair", "2 init.repair", "3", "3"]
    assert not list((tmp_path / "temp").iterdir())


TORCH = """
import warnings, torch, fixkit
def loads():
    model = torch.nn.Linear(1, 1, bias=False, device="meta")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.load_state_dict({"weight": torch.ones(1, 1)})
    return not model.weight.is_meta

print(loads())
fixkit.enable({"init": {"weights": (weights := {"weight": torch.ones(1, 1)})}})
print(loads(), fixkit.load_config().init.weights is weights)
fixkit.enable({"init": False})
print(loads())
"""


def test_a_framework_that_is_imported_already_is_patched_and_follows_the_config():
    assert run(sys.executable, "-c", TORCH).stdout.split() == ["False", "True", "True", "False"]
