"""Each upcast has the effect that it claims, and each mode allows only what it should."""

import sys
from functools import partial

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, NAdam, RAdam, RMSprop
from torch.testing import assert_close

import fixkit
from tests.core.health.loop import Model, reported, train
from tests.core.precision.models import flat_weights

FUSED = partial(AdamW, fused=True)
LARGE_EPS = partial(AdamW, eps=1e-3)


class MasterWeights(AdamW):
    """Steps fp32 copies, as the optimizers that are made for fp16 do."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.sub_(parameter.grad, alpha=0.1))


def run(make, config=None, *, scaled=False, dtype=torch.float16, upcast_by_hand=False):
    """Return the weights after eight steps, and what the precision fix did before them."""
    model = Model(64).to(dtype)
    model = model.float() if upcast_by_hand else model
    optimizer = make(model.parameters(), lr=1e-4)
    settings = {"report": False, "health": False, **(config or {"precision": False})}
    session = fixkit.Session(settings)
    facts = {"training": True, "optimizers": [optimizer], "scaler": scaled}
    session.fix(session.describe(model, **facts), "precision")
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    train(model, optimizer, steps=8, config=settings, scaler=scaler)
    found = reported(session.report, "precision")
    return flat_weights(model), [(f.status, f.effect, f.setting) for f in found]


def fused_or_skip():
    try:
        FUSED([torch.zeros(1)])
    except RuntimeError:
        pytest.skip("This torch has no fused Adam for a CPU.")


def assert_same(one, other):
    assert_close(one, other, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("make", [Adam, AdamW, NAdam, RAdam, RMSprop, Adagrad])
def test_an_optimizer_whose_eps_underflows_is_rescued(make):
    unpatched, _ = run(make)
    assert not unpatched.isfinite().all()
    for mode in ("fix", "exact"):
        weights, found = run(make, {"mode": mode})
        assert_same(weights, run(make, upcast_by_hand=True)[0])
        assert found == [("fixed", "rescued", "precision")]
    weights, found = run(make, {"mode": "observe"})
    assert_same(weights, unpatched)
    assert found == [("warning", "none", "precision")]


@pytest.mark.parametrize("make", [SGD, LARGE_EPS, MasterWeights])
def test_a_scaler_is_rescued_whatever_the_optimizer(make):
    for config in (None, {"mode": "observe"}):
        with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
            run(make, config, scaled=True)
    weights, found = run(make, {"mode": "exact"}, scaled=True)
    assert_same(weights, run(make, scaled=True, upcast_by_hand=True)[0])
    assert found == [("fixed", "rescued", "precision")]


@pytest.mark.parametrize("scaled", [False, True])
def test_fused_adam_runs_and_is_wrong(scaled):
    fused_or_skip()
    start, unpatched = flat_weights(Model(64).half()), run(FUSED, scaled=scaled)[0]
    right, _ = run(FUSED, scaled=scaled, upcast_by_hand=True)
    # Adam moves no weight by much more than the learning rate in a step.
    assert (unpatched - start).abs().max() > 3 * (right - start).abs().max()
    weights, found = run(FUSED, {"mode": "fix"}, scaled=scaled)
    assert_same(weights, right)
    assert found == [("fixed", "changed_result", "precision")]
    weights, found = run(FUSED, {"mode": "exact"}, scaled=scaled)
    assert_same(weights, unpatched)
    assert found == [("warning", "none", "precision")]


@pytest.mark.parametrize("make", [SGD, LARGE_EPS, MasterWeights])
def test_a_run_that_works_is_upcast_only_on_request(make):
    unpatched, _ = run(make)
    assert unpatched.isfinite().all()
    weights, found = run(make, {"mode": "fix"})
    assert_same(weights, unpatched)
    assert found == [("warning", "none", "precision.upcast")] * (make is LARGE_EPS)
    weights, found = run(make, {"precision": {"upcast": True}})
    assert_same(weights, run(make, upcast_by_hand=True)[0])
    assert found == [("fixed", "changed_result", "precision")]
    assert_same(run(make, {"mode": "exact", "precision": {"upcast": True}})[0], unpatched)


def test_the_key_turns_the_upcast_off():
    weights, found = run(AdamW, {"precision": {"upcast": False}})
    assert (weights.dtype, found) == (torch.float16, [])


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_a_bare_module_is_upcast_only_where_the_result_may_change(mode):
    model = Model().half()
    (finding,) = reported(fixkit.apply(model, {"mode": mode, "loss": False}), "precision")
    expected = ("changed_result", torch.float32) if mode == "fix" else ("none", torch.float16)
    assert (finding.effect, model.head.weight.dtype) == expected
    way_out = {
        "fix": "precision.upcast: false",
        "exact": "upcast_trainable",
        "observe": "mode: fix",
    }
    assert way_out[mode] in finding.done


@pytest.mark.parametrize("mode", ["exact", "observe"])
@pytest.mark.parametrize(
    "setting",
    [{"bf16_updates": "fp32"}, {"bf16_updates": "stochastic"}, {"optimizer_state": "8bit"}],
)
def test_the_opt_in_keys_need_mode_fix(mode, setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim.subclass_8bit", None)  # It is not needed.
    model = Model(64).bfloat16()
    optimizer = AdamW(model.parameters(), 1e-4)
    config = {"mode": mode, "precision": setting, "report": False, "loss": False}
    findings = reported(fixkit.apply(model, config), "precision")
    findings += reported(train(model, optimizer, steps=8, config=config), "precision")
    assert_same(flat_weights(model), run(AdamW, dtype=torch.bfloat16)[0])
    assert {(f.status, f.setting) for f in findings} == {
        ("warning", f"precision.{next(iter(setting))}")
    }
