"""Stochastic rounding and 8-bit state, with torchao, on the optimizer that the script made."""

import copy
import io
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import LambdaLR

from tests.core.health.loop import Model, outcome, reported, train
from tests.core.precision.models import flat_weights

STOCHASTIC = {"precision": {"bf16_updates": "stochastic"}}
EIGHT_BIT = {"precision": {"optimizer_state": "8bit"}}
BOTH = {"precision": {"bf16_updates": "stochastic", "optimizer_state": "8bit"}}


def movement(model, make, **options):
    before = flat_weights(model).float()
    train(model, make(model.parameters()), **options)
    return flat_weights(model).float() - before


@pytest.mark.parametrize("config", [STOCHASTIC, BOTH], ids=["alone", "with 8-bit state"])
def test_small_updates_are_kept_on_average(config):
    make, start = partial(AdamW, lr=2e-5), Model(64).bfloat16()
    exact = movement(copy.deepcopy(start).float(), make, steps=20)
    unpatched, rounded = (
        movement(copy.deepcopy(start), make, steps=20, config=c) for c in ({}, config)
    )
    body = slice(20 * 64, None)  # The embeddings are so large that chance would dominate.

    def fraction_kept(moved):
        return float(moved[body] @ exact[body] / (exact[body] @ exact[body]))

    assert fraction_kept(unpatched) < 0.2
    assert fraction_kept(rounded) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        partial(AdamW, weight_decay=3.0, betas=(0.5, 0.9)),
        partial(Adam, weight_decay=0.1, amsgrad=True, eps=1e-2),
        partial(AdamW, fused=True),
    ],
    ids=["AdamW", "Adam", "fused"],
)
def test_8_bit_state_follows_the_optimizer_its_groups_and_its_schedule(make, closure):
    def run(config):
        model = Model(64)
        groups = [
            {"params": model.body.parameters(), "lr": 3e-3},
            {"params": model.head.parameters()},
        ]
        optimizer, before = make(groups), flat_weights(model.body)
        scheduler = LambdaLR(optimizer, lambda step: 0.5**step)
        train(model, optimizer, scheduler=scheduler, closure=closure, config=config)
        assert model.body[0].weight.grad is not None
        return flat_weights(model.body) - before, optimizer.state[model.body[0].weight]

    (unpatched, _), (ours, state) = run({}), run(EIGHT_BIT)
    assert (ours - unpatched).norm() < 0.03 * unpatched.norm()
    assert state["exp_avg"].codes.dtype == state["exp_avg_sq"].codes.dtype == torch.uint8
    assert state["step"] == 4


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_still_unscales_and_skips(fused):
    def run(config):
        model = Model(64)
        make = partial(AdamW, eps=1e-2, fused=fused)  # So large that the gradients' scale counts.

        def loss(step):
            return model() * (math.inf if step == 1 else 1)

        return movement(model, make, loss=loss, scaler=torch.amp.GradScaler("cpu"), config=config)

    unpatched, ours = run({}), run(EIGHT_BIT)
    assert 0 < (ours - unpatched).norm() < 0.03 * unpatched.norm()


def saved_and_loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert not any(name in file.getvalue() for name in (b"fixkit", b"torchao"))
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("first", "second"), [(EIGHT_BIT, {}), ({}, EIGHT_BIT), (EIGHT_BIT,) * 2])
def test_a_checkpoint_resumes_with_and_without(first, second):
    whole, model = movement(Model(64), AdamW, steps=8), Model(64)
    train(model, optimizer := AdamW(model.parameters()), config=first)
    resumed = AdamW(model.parameters())
    resumed.load_state_dict(saved_and_loaded(optimizer))
    train(model, resumed, config=second)
    assert (flat_weights(model) - flat_weights(Model(64)) - whole).norm() < 0.03 * whole.norm()
    assert resumed.state[model.body[0].weight]["step"] == 8


def test_rounding_ignores_the_scripts_random_numbers_and_resumes_exactly():
    def run(seed, *lengths):
        model, saved = Model().bfloat16(), None
        before = torch.manual_seed(seed).get_state()
        for steps in lengths:
            optimizer = AdamW(model.parameters(), 1e-4)
            if saved:
                optimizer.load_state_dict(saved)
            train(model, optimizer, steps=steps, config=STOCHASTIC)
            saved = saved_and_loaded(optimizer)
        assert torch.equal(torch.get_rng_state(), before)
        return flat_weights(model)

    assert torch.equal(run(1, 4), run(2, 2, 2))


def test_a_second_run_converts_once_and_a_third_can_undo_it():
    model = Model(64)
    optimizer = AdamW(model.parameters())
    for config in (EIGHT_BIT, EIGHT_BIT):
        (finding,) = reported(train(model, optimizer, config=config), "precision")
        assert outcome(finding) == ("fixed", "precision.optimizer_state", "8bit")
        assert finding.effect == "changed_result"
        assert "6,740" in finding.seen
        assert "4,096" in finding.done
    train(model, optimizer)
    state = optimizer.state[model.body[0].weight]
    assert (state["step"], type(state["exp_avg"])) == (12, torch.Tensor)


class OwnStep(AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(SGD, lr=0.1), "SGD"),
        (partial(AdamW, maximize=True), "AdamW with maximize"),
        (OwnStep, "OwnStep"),
    ],
)
def test_another_optimizer_is_skipped_with_a_warning(make, cause):
    unpatched, model = movement(Model(64).bfloat16(), make), Model(64).bfloat16()
    before = flat_weights(model).float()
    findings = reported(train(model, make(model.parameters()), config=BOTH), "precision")
    assert [outcome(finding) for finding in findings if finding.topic] == [
        ("warning", "precision.bf16_updates", f"stochastic skipped: {cause}"),
        ("warning", "precision.optimizer_state", f"8bit skipped: {cause}"),
    ]
    assert torch.equal(flat_weights(model).float() - before, unpatched)


def test_a_size_that_is_no_multiple_of_256():
    layer = nn.Linear(99, 99)
    optimizer = AdamW(layer.parameters())
    train(layer, optimizer, lambda _: layer(torch.ones(99)).square().sum(), config=EIGHT_BIT)
    assert optimizer.state[layer.weight]["exp_avg"].block_size == 121
