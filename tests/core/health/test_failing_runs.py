"""Runs that do not train, and the error or warning that each gets."""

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
from tests.core.health.loop import VOCAB, Model, outcome, reported, train

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore::FutureWarning")


def stopped(topic, *args, match=None, **kwargs):
    """Return the error that ends the run."""
    with pytest.raises(FixkitError, match=match) as caught:
        train(*args, **kwargs)
    assert caught.value.topic == topic
    return caught.value


def stop(topic, *args, **kwargs):
    """Return the number of the update that ends the run."""
    error = stopped(topic, *args, **kwargs)
    last = reported(error.report)[-1]
    assert (last.status, last.setting, last.message) == ("stopped", "health", str(error))
    return error.step + 1


def warning(topic, report):
    """Return the message of the only warning."""
    (finding,) = reported(report)
    assert outcome(finding) == ("warning", "health", topic)
    return finding.message


def test_meta_weights():
    model = Model()
    model.body.to("meta")
    stopped("meta tensors", model, match=r"body\.0\.weight, body\.0\.bias")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_bad_value_in_a_frozen_weight(value, dtype):
    model = Model().to(dtype)
    model.body.requires_grad_(False)[0].weight[3, 5] = value
    stopped("non-finite initial weights", model, match=r": body\.0\.weight\.")


def test_adam_in_fp16_makes_the_weights_nan():
    model = Model().half()
    model.head.weight.register_hook(lambda gradient: gradient * 1e-4)
    assert stop("non-finite weights", model, AdamW(model.parameters()), match="update 1") == 1


def test_a_nan_buffer_under_a_scaler_that_skips_every_step():
    model = Model()
    model.register_buffer("inv_freq", torch.full((16,), math.nan), persistent=False)

    def loss(_):
        return model.loss(model.body(model.embed.weight[:12].repeat(2, 1) * model.inv_freq)[None])

    scaler = torch.amp.GradScaler("cpu")
    assert stop("nan buffers and loss", model, loss=loss, scaler=scaler, match="inv_freq") == 1


@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizer_from_before_the_parameters_were_replaced(closure):
    model = Model()
    optimizer = AdamW(model.parameters())
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert stop("stale optimizer", model, optimizer, closure=closure) == 1


def test_an_optimizer_from_before_the_adapters_were_added():
    model = Model()
    optimizer = AdamW(model.parameters())
    model.requires_grad_(False).body.append(nn.Linear(16, 16))
    assert stop("stale optimizer", model, optimizer) == 3


def test_a_head_that_was_replaced_after_the_optimizer_was_built():
    model = Model()
    optimizer = AdamW(model.parameters())
    model.head = nn.Linear(16, VOCAB + 4)
    assert "head.weight, head.bias," in warning("unheld", train(model, optimizer))


def test_missing_gradients():
    model = Model()
    assert stop("no gradients", model, loss=lambda _: model().detach().requires_grad_()) == 3


def test_zero_gradients_while_weight_decay_moves_the_weights():
    model = Model()
    assert stop("zero gradients", model, AdamW(model.parameters()), lambda _: model() * 0) == 3


def test_weights_that_were_never_loaded_under_a_loss_of_unknown_form():
    model = Model()
    model.head.bias = None
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert stop("zero gradients", model, loss=lambda _: model().square().sqrt()) == 3


def test_zero_gradients_of_another_loss_only_warn():
    model = Model()
    report = train(model, loss=lambda _: (model() * 0).exp(), steps=25)
    assert "20 updates" in warning("zeros", report)


def test_a_detached_loss_is_explained_beside_torchs_error():
    model = Model()
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        train(model, loss=lambda _: model().detach())
    assert outcome(reported(caught.value.report)[0]) == ("stopped", "health", "detached loss")


@pytest.mark.parametrize("head_trains", [False, True])
def test_reentrant_checkpointing_after_frozen_embeddings(head_trains):
    model = Model()
    model.embed.requires_grad_(False)
    model.head.requires_grad_(head_trains)
    model.body = checkpoint_wrapper(model.body, CheckpointImpl.REENTRANT)
    match = r"body\.0\.weight.*use_reentrant=False"
    assert stop("reentrant checkpointing", model, match=match) == 1


def test_a_hand_written_reentrant_checkpoint_only_warns():
    model = Model()
    model.embed.requires_grad_(False)
    model.body.forward = lambda x: checkpoint(model.body[0], x, use_reentrant=True)
    message = warning("missing", train(model))
    assert "body.0.weight" in message
    assert "reentrant" in message


def test_gradients_that_are_clipped_to_nothing():
    model = Model()
    report = train(model, before_step=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0))
    assert "3 updates" in warning("still", report)


def test_a_model_in_eval_mode_inside_a_module_in_train_mode():
    outer = nn.ModuleDict({"lm": Model(dropout=0.1).eval()})
    outer.lm.body.gradient_checkpointing = True
    message = warning("eval mode", train(outer, loss=lambda _: outer.lm(), steps=1))
    assert message.startswith("lm ")
    assert "dropout and activation checkpointing" in message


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
    report = train(model, config=config, steps=1, **facts)
    if warns:
        assert "= 2.996" in warning("guessing", report)
    else:
        assert not reported(report)


def test_a_late_bad_loss_that_spares_the_weights_warns():
    model = Model()
    report = train(model, loss=lambda step: model() + (math.inf if step == 12 else 0), steps=14)
    assert "update 14" in warning("non-finite loss", report)


def test_weights_that_turn_nan_late_stop_the_run_at_the_next_check():
    model = Model()

    def loss(step):
        return model() * (math.nan if step == 12 else 1)

    match = r"update 20: embed\.weight"
    assert stop("non-finite weights", model, loss=loss, steps=100, match=match) == 20


def test_a_nan_buffer_that_spares_the_loss_only_warns():
    model = Model()
    model.register_buffer("unset", torch.tensor(math.nan))
    assert "unset." in warning("buffers", train(model))


def test_a_scaler_that_never_stops_skipping():
    model = Model()
    model.head.bias.register_hook(lambda gradient: gradient * math.inf)
    scaler = torch.amp.GradScaler("cpu")
    assert "100 updates" in warning("no step", train(model, scaler=scaler, steps=100))


def test_deepspeed_hides_the_gradients():
    model = Model()
    report = train(model, SGD([nn.Parameter(torch.ones(1))], 0.1), sharding="deepspeed")
    warning("deepspeed", report)


def test_a_check_that_fails_says_so_and_lets_the_run_go_on(monkeypatch):
    monkeypatch.setattr(tensors, "checksums", lambda _: 1 / 0)
    assert "ZeroDivisionError" in warning("blind", train(Model()))
