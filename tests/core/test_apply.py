import sys

import pytest
import torch
from torch import nn

import fixkit
from tests.processes import run


def outcomes(report):
    return [(finding.fix, finding.status) for finding in report.findings]


def test_every_fix_reports_on_a_bare_module(capsys):
    report = fixkit.apply(nn.Linear(2, 2))
    fixes = ["init", "tokenizer", "precision", "loss", "collate"]
    assert outcomes(report) == [(fix, "not_needed") for fix in fixes]
    assert capsys.readouterr().err.count("not_needed") == 5


def test_false_turns_a_fix_off():
    model = nn.Linear(2, 2).half()
    assert ("precision", "not_needed") in outcomes(fixkit.apply(model, {"precision": False}))
    assert model.weight.dtype == torch.float16
    assert ("precision", "fixed") in outcomes(fixkit.apply(model, {}))
    assert model.weight.dtype == torch.float32


def test_a_later_config_can_turn_the_loss_off_and_a_bad_one_is_not_kept():
    model = nn.Sequential(nn.Linear(2, 5))
    fixkit.apply(model, {"loss": {"head": "0", "chunk_tokens": 1}})
    with pytest.raises(fixkit.FixkitError, match="no module of that name"):
        fixkit.apply(model, {"loss": {"head": "1"}})
    fixkit.apply(model)
    assert type(model(torch.ones(3, 2))) is not torch.Tensor
    fixkit.apply(model, {"loss": False})
    assert type(model(torch.ones(3, 2))) is torch.Tensor


def test_an_error_is_reported_as_stopped(capsys):
    with pytest.raises(fixkit.FixkitError, match="meta"):
        fixkit.apply(nn.Linear(2, 2, device="meta"))
    assert "init       stopped" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["gpt2", [nn.Linear(1, 1)], None])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(fixkit.FixkitError, match="no adapter for builtins"):
        fixkit.apply(target)


def test_a_plugin_can_wrap_a_built_in_fix():
    class Spy:
        @fixkit.hookimpl(wrapper=True)
        def fixkit_set_precision(self, run):
            before = run.model.weight.dtype
            result = yield
            run.report.add(fixkit.Finding("spy", "fixed", f"{before} {run.model.weight.dtype}"))
            return result

    session = fixkit.Session()
    session.plugins.register(Spy())
    session.fix(session.describe(nn.Linear(2, 2).half()))
    assert session.report.findings[-1].message == "torch.float16 torch.float32"


@pytest.mark.slow
def test_importing_and_finding_plugins_loads_no_framework():
    code = "import sys, fixkit.commands.cli, fixkit.commands.run.import_hooks as hooks\n"
    code += "hooks.load_plugins(); print(*sys.modules)"
    modules = set(run(sys.executable, "-c", code).stdout.split())
    assert "fixkit_hf.plugin" in modules
    assert not modules & {"torch", "transformers", "accelerate"}


def test_every_public_name_resolves():
    assert all(getattr(fixkit, name) is not None for name in fixkit.__all__)
