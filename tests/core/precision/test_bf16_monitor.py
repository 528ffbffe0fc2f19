"""The updates that bf16 loses to rounding are measured, and fp32 weights keep them."""

import re
import sys

import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

import fixkit
from tests.core.health.loop import Model, outcome, reported, train
from tests.core.precision.models import flat_weights

KEY = "precision.bf16_updates"


def fraction_in(message):
    return int(re.search(r"(\d+)%", message)[1]) / 100


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(("rate", "status"), [(2e-6, "warning"), (1e-4, "not_needed")])
def test_the_fraction_is_that_of_all_weights_with_a_gradient(rate, status, closure):
    model = Model(256).bfloat16()
    model.idle = nn.Embedding(500, 256).bfloat16()
    model.body.register_forward_hook(lambda _, args, out: out + model.idle(torch.tensor(0)))
    before = flat_weights(model)
    report = train(model, AdamW(model.parameters(), rate), steps=1, closure=closure)
    has_grad = torch.cat([parameter.grad.flatten() != 0 for parameter in model.parameters()])
    (finding,) = (finding for finding in report.findings if finding.fix == "precision")
    assert outcome(finding) == (status, KEY, "")
    exact = (flat_weights(model) == before)[has_grad].float().mean().item()
    assert fraction_in(finding.seen) == pytest.approx(exact, abs=0.03)
    assert ("stochastic" in finding.done) == (status == "warning")


@pytest.mark.parametrize(("peak", "warns"), [(1e-5, True), (1e-1, False)])
def test_a_warm_up_is_judged_at_its_peak(peak, warns):
    model = Model().bfloat16()
    optimizer = AdamW(model.parameters(), peak)
    scheduler = LambdaLR(optimizer, lambda step: min(1, 10.0 ** (step - 5)) if step else 0)
    report = train(model, optimizer, scheduler=scheduler, steps=8)
    (finding,) = (finding for finding in report.findings if finding.fix == "precision")
    assert f" {peak:g}," in finding.seen
    assert outcome(finding) == ("warning" if warns else "not_needed", KEY, "")
    assert not optimizer._optimizer_step_pre_hooks


@pytest.mark.parametrize("steps", [3, 9], ids=["cut short", "whole"])
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_small_steps_of_a_warm_up_raise_no_alarm(steps, by_hand):
    model = Model().bfloat16()
    optimizer = AdamW(model.parameters(), 0.1)

    def factor(step):
        return min(1, 10.0 ** (step - 7))

    def set_rate(step):
        optimizer.param_groups[0]["lr"] = 0.1 * factor(step)

    warm_up = {"before_step": set_rate} if by_hand else {"scheduler": LambdaLR(optimizer, factor)}
    assert not reported(train(model, optimizer, steps=steps, **warm_up), "precision")


def test_lora_in_bf16_raises_no_alarm():
    model = Model().requires_grad_(False)
    model.down, model.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
    nn.init.zeros_(model.up.weight)
    model.body.register_forward_hook(lambda _, args, out: out + model.up(model.down(*args)))
    optimizer = AdamW(model.bfloat16().parameters(), 1e-6)
    assert not reported(train(model, optimizer), "precision")


def test_a_fault_inside_the_step_is_a_warning(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr("fixkit.fixes.precision.bf16_monitor._sample_of", lambda _: 1 / 0)
    model = Model().bfloat16()
    optimizer = AdamW(model.parameters())
    (finding,) = reported(train(model, optimizer), "precision")
    assert finding.topic.startswith("fault")
    assert not optimizer._optimizer_step_pre_hooks


def test_with_the_fix_off_nothing_is_measured():
    model = Model().bfloat16()
    report = train(model, AdamW(model.parameters(), 1e-5), config={"precision": False})
    assert not reported(report, "precision")


def test_fp32_trainables_take_every_update():
    model = Model().bfloat16()
    model.body.requires_grad_(False)
    optimizer, before = AdamW(model.head.parameters(), 2e-5), flat_weights(model.head)
    config = {"precision": {"bf16_updates": "fp32"}, "report": False}
    session = fixkit.Session(config)
    session.fix(session.describe(model, training=True, optimizers=[optimizer]), "precision")
    (finding,) = reported(session.report, "precision")
    assert outcome(finding) == ("fixed", KEY, "")
    assert finding.seen.startswith("340 ")
    assert not reported(train(model, optimizer, config=config, steps=1), "precision")
    assert (flat_weights(model.head) != before).all()
    assert model.body[0].weight.dtype == model.embed.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("setting", [{"bf16_updates": "stochastic"}, {"optimizer_state": "8bit"}])
def test_without_torchao_the_error_comes_before_training(setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim.subclass_8bit", None)
    with pytest.raises(fixkit.FixkitError, match=f"precision.{next(iter(setting))} needs torchao"):
        fixkit.apply(Model(), {"precision": setting, "report": False})
