"""The first module whose output overflows fp16 is named."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.core.health.loop import Model, outcome, reported, train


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
    (finding,) = reported(report, "precision")
    assert outcome(finding) == ("warning", "precision", "overflow")
    assert " body.1 (Gain)" in finding.seen
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16, None])
@pytest.mark.parametrize("weights", [torch.float16, torch.bfloat16, torch.float32])
def test_one_bad_batch_raises_no_alarm_and_its_hooks_suit_any_dtypes(weights, autocast):
    model, hooked = with_gain().to(weights), []

    def loss(step):
        hooked.append(bool(model.head._forward_hooks))
        model.body[1].factor = 1e30 if step == 2 else 1.0
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            return model()

    def skip(step):
        if step == 2:
            model.zero_grad()

    report = train(model, loss=loss, before_step=skip, autocast=torch.float16, steps=54)
    assert not reported(report, "precision")
    assert hooked == [False] * 3 + [True] * 50 + [False]


def test_an_overflow_that_the_model_clamps_raises_no_alarm():
    model = with_gain()
    model.body[1].factor, model.body[2] = 1000.0, nn.Hardtanh()
    report = train(model, loss=lambda _: in_fp16(model), autocast=torch.float16)
    assert not reported(report, "precision")


def test_a_fault_in_a_hook_is_a_warning(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr("fixkit.fixes.precision.fp16_overflow._first_activation", lambda _: 1 / 0)
    model = with_gain()
    model.body[1].factor = 1000.0
    report = train(model, loss=lambda _: in_fp16(model), scaler=torch.amp.GradScaler("cpu"))
    assert [f.topic for f in reported(report, "precision")] == ["fault: the overflow check"]
