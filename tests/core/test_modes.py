"""The policy, ``strict`` and the safety net, apart from any one fix."""

import io
import os
import pickle

import pytest
import torch
from torch import nn

import fixkit
from fixkit import ConfigError, Finding, FixkitError, Policy, Steps, StepWatcher, load_config
from fixkit.adapting import no_safety_net, safety_net

WARNING = Finding("loss", "warning", "Seen.", "Advice.", "loss.head")


def policy(**config):
    return Policy.of(load_config(config))


def change(effect):
    return Finding("collate", "fixed", "Seen.", "Done.", "collate.single_bos", effect=effect)


def steps_of(*watchers, **config):
    report = fixkit.Session({"report": False, **config}).report
    return Steps(watchers, report), report


def step(steps):
    steps.before_backward(torch.zeros(()))
    steps.after_backward()
    steps.after_update()


class Raising(StepWatcher):
    fix = "health"

    def __init__(self, error, checks=""):
        self.error, self.checks, self.calls = error, checks, 0

    def after_backward(self, microbatch):
        self.calls += 1
        raise self.error


@pytest.mark.parametrize(
    ("mode", "allowed"),
    [
        ("fix", {"same_result", "rescued", "changed_result"}),
        ("exact", {"same_result", "rescued"}),
        ("observe", set()),
    ],
)
@pytest.mark.parametrize("effect", ["same_result", "rescued", "changed_result"])
@pytest.mark.parametrize("written", [{}, {"single_bos": True}])
def test_a_mode_allows_its_effects_whatever_is_written(mode, allowed, effect, written):
    found = policy(mode=mode, collate=written).decide(change(effect), "drop one")
    expected = ("fixed", effect) if effect in allowed else ("warning", "none")
    assert (found.status, found.effect) == expected


def test_a_doubt_is_a_warning_that_names_the_key_unless_that_is_written():
    doubted = policy().decide(change("changed_result"), "drop one", doubt="Unclear.")
    assert doubted.status == "warning"
    assert "`collate.single_bos: true`" in doubted.done
    config = pickle.loads(pickle.dumps(load_config({"collate": {"Single-BOS": "yes"}})))
    assert Policy.of(config).decide(change("changed_result"), "", doubt="?").status == "fixed"


@pytest.mark.parametrize("text", ["mode: Observe\nstrict: yes", "MODE: ' observe'\nStrict: 'true'"])
def test_the_keys_are_read_as_people_type_them(tmp_path, text):
    (tmp_path / "fixkit.yaml").write_text(text)
    config = load_config()
    assert (config.mode, config.strict) == ("observe", True)
    assert pickle.loads(pickle.dumps(config)).mode == "observe"
    assert load_config(config.model_dump()).mode == "observe"


@pytest.mark.parametrize(
    ("config", "named"),
    [({"mode": "watch"}, "observe"), ({"mode": False}, "exact"), ({"strikt": True}, "'strict'")],
)
def test_a_wrong_mode_gets_the_choices(config, named):
    with pytest.raises(ConfigError, match=named):
        load_config(config)


def test_the_environment_outranks_any_config(monkeypatch):
    monkeypatch.setenv("FIXKIT_MODE", "observe")
    given = fixkit.Config(mode="fix", collate={"single_bos": True})
    assert Policy.of(load_config(given)) == Policy("observe", False, {"collate.single_bos"})
    monkeypatch.setenv("FIXKIT_MODE", "watch")
    with pytest.raises(ConfigError, match="FIXKIT_MODE"):
        load_config()


def test_strict_stops_before_the_optimizer_step():
    steps, report = steps_of(strict=True)
    step(steps)
    steps.before_backward(torch.zeros(()))
    report.add(WARNING)
    with pytest.raises(FixkitError, match="Advice"):
        steps.after_backward()
    assert [(f.status, f.setting) for f in report.findings][-1] == ("stopped", "strict")


def test_strict_lets_a_withdrawn_warning_pass():
    steps, report = steps_of(strict=True)
    report.add(Finding("loss", "warning", "Early.", topic="head"))
    report.add(Finding("loss", "not_needed", "Resolved.", topic="head"))
    step(steps)
    assert report.summary["needs_attention"] == []


def test_strict_stops_a_bare_module_at_once():
    with pytest.raises(FixkitError, match="strict"):
        fixkit.apply(nn.Linear(2, 2).half(), {"strict": True, "mode": "exact", "report": False})
    report = fixkit.apply(nn.Linear(2, 2), {"strict": True, "report": False})
    with pytest.raises(FixkitError, match="Advice"):
        report.add(WARNING)


def test_observe_stops_nothing_even_if_strict():
    steps, report = steps_of(Raising(FixkitError("Cannot train.")), mode="observe", strict=True)
    step(steps)
    assert [(f.status, f.seen) for f in report.findings] == [("warning", "Cannot train.")]


def test_a_fault_in_a_check_ends_only_that_check(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    steps, report = steps_of(watcher := Raising(KeyError("x"), "the check"))
    step(steps)
    step(steps)
    assert watcher.calls == 1
    assert [(f.fix, f.status) for f in report.findings] == [("health", "warning")]
    assert "KeyError" in report.findings[0].seen


def test_the_net_catches_no_stop_and_no_fault_that_may_have_changed_the_run(monkeypatch):
    with pytest.raises(KeyError):  # The tests turn the net off.
        step(steps_of(Raising(KeyError("x"), "the check"))[0])
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    with pytest.raises(FixkitError):
        step(steps_of(Raising(FixkitError("Stop."), "the check"))[0])
    with pytest.raises(KeyError):
        step(steps_of(Raising(KeyError("x")))[0])
    with pytest.raises(KeyError), safety_net(print, "init", "loading"), no_safety_net():
        raise KeyError


class Faulty:
    @fixkit.hookimpl
    def fixkit_chunk_loss(self, run):
        raise KeyError("x")


def test_under_observe_no_fault_in_a_hook_ends_the_run(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    fixing, observing = (
        fixkit.Session({"mode": m}, plugins=[Faulty()]) for m in ("fix", "observe")
    )
    with pytest.raises(KeyError):
        fixing.fix(fixing.describe(nn.Linear(2, 2)))
    observing.fix(observing.describe(nn.Linear(2, 2)))
    assert observing.report.summary["needs_attention"] == ["loss"]


def test_a_fault_in_the_init_fix_ends_only_a_run_that_needs_its_load(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr("fixkit.fixes.init.shards.missing_private_api", lambda model: {}["x"])
    assert fixkit.apply(nn.Linear(2, 2)).summary["needs_attention"] == ["init"]
    with pytest.raises(KeyError):
        fixkit.apply(nn.Linear(2, 2), {"init": {"weights": nn.Linear(2, 2).state_dict()}})


@pytest.mark.parametrize("state", ["ascii", "closed", "broken pipe"])
def test_a_log_that_cannot_take_the_report_does_not_end_the_run(state, monkeypatch):
    reading, writing = os.pipe()
    log = io.TextIOWrapper(open(writing, "wb", buffering=0), "ascii", write_through=True)  # noqa: SIM115
    {"ascii": log.flush, "closed": log.close, "broken pipe": lambda: os.close(reading)}[state]()
    monkeypatch.setattr("sys.stderr", log)
    steps, report = steps_of(report=True)
    report.add(Finding("loss", "warning", "«Seen»"))
    step(steps)
    steps.close()
    log.close()
    if state != "broken pipe":
        with open(reading) as shown:
            assert shown.read().count("?Seen?") == (2 if state == "ascii" else 0)
