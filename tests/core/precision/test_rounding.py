"""The measure of updates that bf16 loses, its cure by fp32, and the search for an overflow."""

import re
import sys

import pytest
import torch
from torch import nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

import fixkit
from tests.core.health.loop import Model, said, train


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def share_in(message):
    return int(re.search(r"lost (\d+)%", message)[1]) / 100


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("rate", [2e-5, 1e-4])
def test_the_share_is_that_of_all_weights_with_a_gradient(rate, closure):
    model = Model(256).bfloat16()
    model.idle = nn.Embedding(500, 256).bfloat16()
    model.body.register_forward_hook(lambda _, args, out: out + model.idle(torch.tensor(0)))
    before = weights(model)
    report = train(model, AdamW(model.parameters(), rate), steps=1, closure=closure)
    pushed = torch.cat([parameter.grad.flatten() != 0 for parameter in model.parameters()])
    (message,) = said(report, "precision")
    exact = (weights(model) == before)[pushed].float().mean().item()
    assert share_in(message) == pytest.approx(exact, abs=0.03)
    assert "precision.bf16_updates to stochastic" in message


@pytest.mark.parametrize(("peak", "warns"), [(1e-4, True), (1e-1, False)])
def test_a_warm_up_is_judged_at_its_peak(peak, warns):
    model = Model().bfloat16()
    optimizer = AdamW(model.parameters(), peak)
    scheduler = LambdaLR(optimizer, lambda step: min(1, 10.0 ** (step - 5)) if step else 0)
    report = train(model, optimizer, scheduler=scheduler, steps=8)
    (finding,) = (finding for finding in report.findings if finding.fix == "precision")
    assert f"learning rate of {peak:g}," in finding.seen
    assert finding.status == ("warning" if warns else "not_needed")
    assert not optimizer._optimizer_step_pre_hooks


def test_with_the_fix_off_nothing_is_measured():
    model = Model().bfloat16()
    report = train(model, AdamW(model.parameters(), 1e-5), config={"precision": False})
    assert not said(report, "precision")


def test_fp32_trainables_take_every_update():
    model = Model().bfloat16()
    model.body.requires_grad_(False)
    optimizer, before = AdamW(model.head.parameters(), 2e-5), weights(model.head)
    config = {"precision": {"bf16_updates": "fp32"}, "report": False}
    session = fixkit.Session(config)
    session.fix(session.describe(model, training=True, optimizers=[optimizer]), "precision")
    assert "340 trainable parameters were bf16" in said(session.report, "precision")[0]
    assert not said(train(model, optimizer, config=config, steps=1), "precision")
    assert (weights(model.head) != before).all()
    assert model.body[0].weight.dtype == model.embed.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("setting", [{"bf16_updates": "stochastic"}, {"optimizer_state": "8bit"}])
def test_without_torchao_the_error_comes_before_training(setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.optim.subclass_8bit", None)
    with pytest.raises(fixkit.FixkitError, match=f"precision.{next(iter(setting))} needs torchao"):
        fixkit.apply(Model(), {"precision": setting, "report": False})


class Gain(nn.Module):
    factor = 1.0

    def forward(self, hidden):
        return hidden * self.factor * self.factor


def with_gain():
    model = Model()
    model.body.insert(1, Gain())
    model.body[2] = nn.Identity()
    return model


def in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return model()


@pytest.mark.parametrize("start", [0, 14])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_first_module_that_overflows_is_named(start, checkpointed):
    model = with_gain()
    if checkpointed:
        forward = model.body.forward
        model.body.forward = lambda hidden: checkpoint(forward, hidden, use_reentrant=False)

    def loss(step):
        model.body[1].factor = 1000.0 if step >= start else 1.0
        return in_fp16(model)

    report = train(model, loss=loss, scaler=torch.amp.GradScaler("cpu"), steps=start + 8)
    (message,) = said(report, "precision")
    assert "first module to overflow is body.1 (Gain)" in message
    assert not any(module._forward_hooks for module in model.modules())


def test_a_healthy_fp16_run_loses_the_probes_after_two_passes():
    model, hooked = with_gain(), []

    def loss(_):
        hooked.append(bool(model.head._forward_hooks))
        return in_fp16(model)

    assert not said(train(model, loss=loss, autocast=torch.float16), "precision")
    assert hooked == [True, True, False, False]
