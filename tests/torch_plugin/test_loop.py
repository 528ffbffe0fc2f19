"""What a script may do between building its model and training it."""

import copy
import gc
import json
import weakref
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fixkit
from fixkit.testing import Meter
from tests.core.precision.test_bf16_scaler import _as_on_cuda  # noqa: F401
from tests.processes import FIXKIT, run
from tests.torch_plugin.driver import (
    CHUNKED,
    LM,
    VOCAB,
    batch,
    enabled,
    fit,
    report_of,
    statuses,
    warnings,
)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5)


def trained(config, forward_of=lambda model: model):
    torch.compiler.reset()
    with enabled(config):
        model = LM()
        optimizer = sgd(model)
        fit(forward_of(model), optimizer)
    return model


def evaluated_first(model):
    with torch.inference_mode():
        model(batch(0))
    return model


def compiled(model, **options):
    return torch.compile(model, backend="aot_eager", **options)


WAYS = {
    "a call": lambda model: model,
    "another method": lambda model: model.loss,
    "evaluated first": evaluated_first,
    "compiled": compiled,
    "a compiled function": lambda model: compiled(lambda ids: model(ids)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_loss_is_chunked_and_the_steps_are_checked(way, capsys):
    model = trained(CHUNKED, WAYS[way])
    assert_close(model.state_dict(), trained(None).state_dict())
    assert statuses(model, "loss") == {"fixed"}
    assert "learning" in {found.topic for found in report_of(model).findings}
    assert not warnings(model)
    printed = capsys.readouterr().err
    assert printed.count("fixkit report") == printed.count("fixkit summary") == 1


def test_the_first_step_is_chunked_too():
    def largest(config):
        with Meter() as meter:
            trained(config)
        return meter.largest

    assert largest(None) >= 64 * VOCAB > 2 * largest(CHUNKED)


@pytest.mark.parametrize("whole", ["model", "function"])
def test_no_graph_is_broken_where_that_is_forbidden(whole):
    def forward_of(model):
        return compiled(model if whole == "model" else lambda ids: model(ids), fullgraph=True)

    model = trained(CHUNKED, forward_of)
    assert_close(model.state_dict(), trained(None).state_dict())
    assert "learning" in {found.topic for found in report_of(model).findings}


def test_a_whole_step_can_be_compiled():
    def train(config):
        with enabled(config):
            model = LM()
            optimizer = sgd(model)

            @compiled
            def step(ids):
                model(ids).backward()
                optimizer.step()
                optimizer.zero_grad()

            for seed in range(4):
                step(batch(seed))
        return model

    torch.compiler.reset()
    model = train(CHUNKED)
    assert_close(model.state_dict(), trained(None).state_dict())
    assert statuses(model, "loss") == {"fixed"}
    assert "learning" in {found.topic for found in report_of(model).findings}


@pytest.mark.parametrize("way", ["a call", "another method", "evaluated first", "compiled"])
def test_fp16_weights_meet_a_scaler(way):
    def train(config, model):
        torch.compiler.reset()
        with enabled(config):
            optimizer = sgd(model)
            fit(WAYS[way](model), optimizer, scaler=torch.amp.GradScaler("cpu"))
        return model

    with pytest.raises(ValueError, match="unscale FP16"):
        train(None, LM().half())
    model = train({}, LM().half())
    assert_close(model.state_dict(), train(None, LM().half().float()).state_dict())
    assert report_of(model).summary["rescued"] == ["precision"]


@pytest.mark.usefixtures("_as_on_cuda")
def test_bf16_weights_stay_beside_a_scaler_that_is_not_used():
    def train(config):
        with enabled(config):
            model, unused = LM().bfloat16(), torch.amp.GradScaler("cpu")
            fit(model, sgd(model))
            assert unused.is_enabled()
        return model.state_dict()

    assert_close(train({}), train(None), rtol=0, atol=0)


def test_an_error_that_the_script_catches_has_stopped_nothing():
    with enabled({}):
        model = LM()
        optimizer = sgd(model)
        with pytest.raises(RuntimeError, match="does not require grad"):
            model(batch(0)).detach().backward()
        fit(model, optimizer)
    assert not report_of(model).summary["needs_attention"]
    assert "learning" in {found.topic for found in report_of(model).findings}


def test_objects_may_be_older_than_fixkit():
    model = LM()
    optimizer = sgd(model)
    with enabled(CHUNKED):
        fit(model, optimizer)
    assert statuses(model, "loss") == {"fixed"}


def test_a_model_that_the_script_has_fixed_keeps_its_session(capsys):
    with enabled({}):
        model = LM()
        optimizer = sgd(model)
        report = fixkit.apply(model, CHUNKED)
        fit(model, optimizer)
    assert report is report_of(model)
    assert "learning" in {found.topic for found in report.findings}
    assert capsys.readouterr().err.count("fixkit report") == 1


@pytest.mark.parametrize("overwrite", [None, True])
def test_the_scripts_own_load_may_be_a_checkpoint_and_so_outranks_init_weights(overwrite):
    torch.save(LM(seed=1).state_dict(), "base.pt")
    with enabled({"init": {"weights": "base.pt", "overwrite": overwrite}}):
        model = LM()
        model.load_state_dict(LM(seed=2).state_dict())
        fit(model, torch.optim.SGD(model.parameters(), 0.0))
    assert_close(model.state_dict(), LM(seed=1 if overwrite else 2).state_dict())
    assert statuses(model, "init") == {"fixed" if overwrite else "warning"}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_can_be_scripted_before_and_after_training():
    with enabled(CHUNKED):
        model = torch.nn.Sequential(torch.nn.Embedding(VOCAB, 8))
        model.add_module("lm_head", torch.nn.Linear(8, VOCAB))
        optimizer = sgd(model)
        torch.jit.script(model)
        fit(lambda ids: model(ids).square().mean(), optimizer)
        assert_close(torch.jit.script(model)(batch(0)), model(batch(0)) + 0)
        assert model.lm_head._forward_pre_hooks


def test_a_sweep_frees_each_model_and_does_not_repeat_its_report_for_ever(capsys):
    gc.disable()
    try:
        with enabled(CHUNKED):
            base, earlier = LM(), []
            for _ in range(6):
                model = copy.deepcopy(base)
                optimizer = sgd(model)
                fit(model, optimizer)
                assert all(reference() is None for reference in earlier)
                assert "fixed" in statuses(model, "loss")
                earlier.append(weakref.ref(model))
    finally:
        gc.enable()
    assert capsys.readouterr().err.count("fixkit report") == 3


SCRIPT = """
import torch
from tests.torch_plugin.driver import LM, fit

def main():
    model = LM().half()
    fit(model, torch.optim.SGD(model.parameters(), 0.5), scaler=torch.amp.GradScaler("cpu"))

main()
"""


@pytest.mark.slow
def test_under_fixkit_run():
    Path("train.py").write_text(SCRIPT)
    Path("fixkit.yaml").write_text(json.dumps(CHUNKED))
    printed = run(*FIXKIT, "run", "train.py").stderr
    assert printed.count("fixkit report") == printed.count("fixkit summary") == 1
    assert "no trainer" not in printed
