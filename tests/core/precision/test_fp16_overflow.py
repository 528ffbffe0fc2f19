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


def test_a_healthy_fp16_run_loses_the_hooks_after_two_passes():
    model, hooked = with_gain(), []

    def loss(_):
        hooked.append(bool(model.head._forward_hooks))
        return in_fp16(model)

    assert not reported(train(model, loss=loss, autocast=torch.float16), "precision")
    assert hooked == [True, True, False, False]
