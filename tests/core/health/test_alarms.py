"""Runs that do not train, and what is said of each."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

from fixkit import FixkitError
from fixkit.fixes.health import tensors
from tests.core.health.loop import VOCAB, Model, said, train

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore::FutureWarning")


def stop(match, *args, **kwargs):
    """Return the number of the update that ends the run."""
    with pytest.raises(FixkitError, match=match) as caught:
        train(*args, **kwargs)
    assert said(caught.value.report)[-1] == str(caught.value)
    return caught.value.step + 1


def test_meta_weights():
    model = Model()
    model.body.to("meta")
    with pytest.raises(FixkitError, match=r"meta device.*body\.0\.weight, body\.0\.bias"):
        train(model)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_bad_value_in_a_frozen_weight(value, dtype):
    model = Model().to(dtype)
    model.body.requires_grad_(False)[0].weight[3, 5] = value
    with pytest.raises(FixkitError, match=r"before training: body\.0\.weight\."):
        train(model)


def test_adam_in_fp16_makes_the_weights_nan():
    model = Model().half()
    model.head.weight.register_hook(lambda gradient: gradient * 1e-4)
    assert stop("after update 1", model, AdamW(model.parameters())) == 1


def test_a_nan_buffer_under_a_scaler_that_skips_every_step():
    model = Model()
    model.register_buffer("inv_freq", torch.full((16,), math.nan), persistent=False)

    def loss(_):
        return model.loss(model.body(model.embed.weight[:12].repeat(2, 1) * model.inv_freq)[None])

    assert stop("inv_freq", model, loss=loss, scaler=torch.amp.GradScaler("cpu")) == 1


@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizer_from_before_the_parameters_were_replaced(closure):
    model = Model()
    optimizer = AdamW(model.parameters())
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert stop("optimizer holds none", model, optimizer, closure=closure) == 1


def test_an_optimizer_from_before_the_adapters_were_added():
    model = Model()
    optimizer = AdamW(model.parameters())
    model.requires_grad_(False).body.append(nn.Linear(16, 16))
    assert stop("optimizer holds none", model, optimizer) == 3


def test_a_head_that_was_replaced_after_the_optimizer_was_built():
    model = Model()
    optimizer = AdamW(model.parameters())
    model.head = nn.Linear(16, VOCAB + 4)
    (message,) = said(train(model, optimizer))
    assert "head.weight, head.bias, which no optimizer holds" in message


def test_missing_gradients():
    model = Model()
    assert stop("No parameter got", model, loss=lambda _: model().detach().requires_grad_()) == 3


def test_zero_gradients_while_weight_decay_moves_the_weights():
    model = Model()
    assert stop("was zero", model, AdamW(model.parameters()), lambda _: model() * 0) == 3


def test_weights_that_never_arrived_under_a_loss_of_unknown_form():
    model = Model()
    model.head.bias = None
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert stop("was zero", model, loss=lambda _: model().square().sqrt()) == 3


def test_zero_gradients_of_another_loss_only_warn():
    model = Model()
    (message,) = said(train(model, loss=lambda _: (model() * 0).exp(), steps=25))
    assert "missing or zero in the first 20 updates" in message


def test_a_detached_loss_is_explained_beside_torchs_error():
    model = Model()
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        train(model, loss=lambda _: model().detach())
    assert "does not depend on any trainable" in said(caught.value.report)[0]


@pytest.mark.parametrize("head_trains", [False, True])
def test_reentrant_checkpointing_after_frozen_embeddings(head_trains):
    model = Model()
    model.embed.requires_grad_(False)
    model.head.requires_grad_(head_trains)
    model.body = checkpoint_wrapper(model.body, CheckpointImpl.REENTRANT)
    assert stop(r"body\.0\.weight.*use_reentrant=False", model) == 1


def test_the_same_written_by_hand():
    model = Model()
    model.embed.requires_grad_(False)
    model.body.forward = lambda x: checkpoint(model.body[0], x, use_reentrant=True)
    (message,) = said(train(model))
    assert "No gradient reached body.0.weight" in message
    assert "reentrant" in message


def test_gradients_that_are_clipped_to_nothing():
    model = Model()
    report = train(model, before_step=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0))
    assert "no weight moved in the first 3 updates" in said(report)[0]


def test_a_model_in_eval_mode_inside_a_module_in_train_mode():
    outer = nn.ModuleDict({"lm": Model(dropout=0.1).eval()})
    outer.lm.body.gradient_checkpointing = True
    (message,) = said(train(outer, loss=lambda _: outer.lm(), steps=1))
    assert "lm is trained in eval mode, which turns off dropout and activation check" in message


@pytest.mark.parametrize(
    ("width", "spread", "facts", "warns"),
    [
        (16, 0.0, {}, True),
        (16, 0.02, {}, False),
        (1024, 0.02, {}, True),
        (1024, 0.02, {"resuming": True}, False),
    ],
)
def test_a_pretrained_model_that_only_guesses(width, spread, facts, warns):
    model = Model(width)
    model.head.weight.data.normal_(0, 1).mul_(spread)
    model.head.bias.data.zero_()
    config = {"init": {"weights": "base"}}
    messages = said(train(model, config=config, steps=1, **facts))
    assert ["ln(vocabulary) = 2.996" in message for message in messages] == [True] * warns


def test_a_late_bad_loss_that_spares_the_weights_warns():
    model = Model()
    report = train(model, loss=lambda step: model() + (math.inf if step == 12 else 0), steps=14)
    assert "not finite at or shortly before update 14" in said(report)[0]


def test_weights_that_are_lost_late_stop_the_run_at_the_next_look():
    model = Model()

    def loss(step):
        return model() * (math.nan if step == 12 else 1)

    assert stop(r"after update 20: embed\.weight", model, loss=loss, steps=100) == 20


def test_a_scaler_that_never_stops_skipping():
    model = Model()
    model.head.bias.register_hook(lambda gradient: gradient * math.inf)
    scaler = torch.amp.GradScaler("cpu")
    assert "No optimizer stepped" in said(train(model, scaler=scaler, steps=100))[0]


def test_deepspeed_hides_the_gradients():
    model = Model()
    report = train(model, SGD([nn.Parameter(torch.ones(1))], 0.1), sharding="deepspeed")
    (message,) = said(report)
    assert "DeepSpeed keeps the gradients" in message


def test_a_check_that_fails_says_so_and_lets_the_run_go_on(monkeypatch):
    monkeypatch.setattr(tensors, "fingerprints", lambda _: 1 / 0)
    (message,) = said(train(Model()))
    assert "The health check failed: ZeroDivisionError" in message
