import json
import sys
import traceback

import pytest
import torch

import fixkit
from fixkit.explaining import add_note
from fixkit.faults import RAISE_VARIABLE
from tests.processes import FIXKIT, run

CAUSE = fixkit.Finding("oven", "warning", "The oven is cold.", "Light it.")


class Explainer:
    def __init__(self, answer=lambda: CAUSE):
        self.answer = answer

    @fixkit.hookimpl
    def fixkit_explain_error(self, run, error):
        return self.answer()


def printed(error):
    return "".join(traceback.format_exception(error))


def explained(error, *plugins, **config):
    session = fixkit.Session({"report": False, **config}, plugins=plugins)
    run = session.describe(torch.nn.Linear(2, 2))
    try:
        raise error
    except BaseException:
        before = error.__traceback__
        session.watch_steps(run).on_error(error)
        session.explain(error, lambda: run)
        assert error.__traceback__ is before
    return session.report


@pytest.mark.parametrize("strict", [False, True])
def test_the_cause_is_on_the_error_once_and_in_the_file(strict, tmp_path):
    error, path = ValueError("no bread"), tmp_path / "report.json"
    explained(error, Explainer(), strict=strict, report={"path": str(path)})
    assert printed(error).count("ValueError: no bread\nfixkit: The oven is cold. Light it.") == 1
    assert printed(error).count("fixkit: The oven") == 1
    assert CAUSE.message in [row["message"] for row in json.loads(path.read_text())["findings"]]


def test_strict_lets_the_script_try_again():
    explained(ValueError("no bread"), Explainer(), strict=True).enforce()


def test_under_observe_only_the_report_has_it():
    error = ValueError("no bread")
    assert CAUSE in explained(error, Explainer(), mode="observe").findings
    assert printed(error).endswith("ValueError: no bread\n")


def test_an_explainer_that_fails_hides_neither_the_error_nor_the_others(monkeypatch):
    monkeypatch.delenv(RAISE_VARIABLE, raising=False)
    error, broken = ValueError("no bread"), Explainer(lambda: 1 / 0)
    explained(error, broken, Explainer(lambda: None))
    assert printed(error).endswith("ValueError: no bread\n")
    assert CAUSE in explained(error, Explainer(), broken).findings


@pytest.mark.parametrize("error", [KeyboardInterrupt(), fixkit.FixkitError("It says why.")])
def test_an_interrupt_and_a_stop_of_ours_are_not_explained(error):
    assert CAUSE not in explained(error, Explainer()).findings


def test_before_notes_existed_only_a_plain_message_is_extended(monkeypatch):
    plain, key, file = RuntimeError("no bread"), KeyError("rye"), OSError(2, "No such file")
    with monkeypatch.context() as patch:
        patch.setattr(traceback, "format_exception_only", lambda error: [str(error)])  # As in 3.10.
        for error in (plain, plain, key, file):
            add_note(error, "Light it.")
    assert plain.args == ("no bread\nfixkit: Light it.",)
    assert (key.args, file.args) == (("rye",), (2, "No such file"))


SCRIPT = """
import torch, fixkit

class Explainer:
    @fixkit.hookimpl
    def fixkit_explain_error(self, run, error):
        return fixkit.Finding("oven", "warning", f"It takes {run.model.in_features}.", "Give that.")

model = torch.nn.Linear(3, 2)
config = {"strict": True, "health": False, "report": {"path": "r.json"}}
fixkit.Session(config, plugins=[Explainer()]).adopt(model)
model(torch.ones(4))
"""


@pytest.mark.slow
def test_an_error_that_ends_a_script_is_explained(tmp_path):
    result = run(*FIXKIT, "run", sys.executable, "-c", SCRIPT, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "cannot be multiplied (1x4 and 3x2)\nfixkit: It takes 3. Give that." in result.stderr
    rows = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert [row["status"] for row in rows if row["status"] != "not_needed"] == ["warning"]
