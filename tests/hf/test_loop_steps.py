"""Gradient accumulation in hand-written Accelerate loops, against the update of one large batch."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import TinyLM, own_loss, with_label_tokens
from tests.hf import tiny


@pytest.fixture
def accelerator(accelerator):
    accelerator.gradient_accumulation_steps = 3
    return accelerator


def new_model():
    torch.manual_seed(0)
    return TinyLM()


def large_batches(*updates):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for microbatches in updates:
        ids, labels = map(torch.cat, zip(*microbatches, strict=True))
        own_loss(model(ids), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def loop(accelerator, model, parts, batches, skipped=None):
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in parts]
    optimizers = accelerator.prepare(*parts, *optimizers)[len(parts) :]
    for index, (ids, labels) in enumerate(batches):
        with accelerator.accumulate(*parts):
            if index != skipped:
                accelerator.backward(own_loss(model(ids), labels))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def test_two_models_with_an_optimizer_each(accelerator):
    model, batches = new_model(), with_label_tokens(1, 21, 9)
    parts = [nn.ModuleList([model.embed, model.body]), model.head]
    assert_close(loop(accelerator, model, parts, batches), large_batches(batches))


def test_a_script_may_leave_out_the_last_backward_pass_of_an_update(accelerator):
    model, batches = new_model(), with_label_tokens(1, 21, 9, 4, 2, 15)
    right = large_batches(batches[:2], batches[3:])
    assert_close(loop(accelerator, model, [model], batches, skipped=2), right)


def test_a_scaler_that_skips_every_step_is_reported(accelerator):
    accelerator.gradient_accumulation_steps = 1
    tiny.add_cpu_scaler(accelerator)
    model = new_model()
    model.head.bias.register_hook(lambda gradient: gradient * torch.inf)
    loop(accelerator, model, [model], with_label_tokens(5) * 101)
    assert ("health", "health", "no step") in tiny.warned_of(fixkit.Session.of(model).report)
