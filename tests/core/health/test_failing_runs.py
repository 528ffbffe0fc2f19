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
from tests.core.health.loop import VOCAB, Model, outcome, reported, train, watch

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


def first_warning(topic, model, optimizer, loss):
    """Return the message of the first warning of a long run, while it is still running."""
    steps, report = watch(model, [optimizer])
    for _ in range(100):
        optimizer.zero_grad()
        steps.before_backward(loss()).backward()
        steps.after_backward()
        optimizer.step()
        steps.after_update()
        if reported(report):
            break
    return warning(topic, report)


def test_a_model_on_the_meta_device():
    stopped("meta tensors", Model().to("meta"), match=r"embed\.weight")


def test_a_meta_layer_that_makes_torch_raise_is_named_beside_the_error():
    model = Model()
    model.body.to("meta")
    with pytest.raises(RuntimeError, match="meta") as caught:
        train(model)
    (finding,) = reported(caught.value.report)
    assert outcome(finding) == ("stopped", "health", "meta tensors")
    assert "body.0.weight, body.0.bias" in finding.seen


def test_a_meta_layer_that_is_called_and_does_not_raise():
    model = Model()
    model.extra = nn.Linear(2, 2, device="meta")

    def loss(_):
        model.extra(torch.ones(2, device="meta"))
        return model()

    assert stop("meta tensors", model, loss=loss, match=r"extra\.weight") == 1
    assert not model.extra._forward_pre_hooks


def filled(value):
    model = Model()
    model.head.bias = None
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


@pytest.mark.parametrize("scaled", [False, True])
def test_weights_that_are_all_nan_stop_the_run_before_its_first_update(scaled):
    scaler = torch.amp.GradScaler("cpu") if scaled else None
    assert stop("non-finite initial weights", filled(math.nan), scaler=scaler) == 1


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_bad_value_in_a_frozen_weight_once_it_has_spread(value, dtype):
    model = Model().to(dtype)
    model.body.requires_grad_(False)[0].weight[3, 5] = value
    update = stop("non-finite initial weights", model, match=r": body\.0\.weight\.")
    assert update == (1 if math.isnan(value) else 2)  # tanh keeps the first loss finite at inf.


def test_adam_in_fp16_makes_the_weights_nan():
    model = Model().half()
    model.head.weight.register_hook(lambda gradient: gradient * 1e-4)
    match = r"update 1.*precision\.upcast"
    assert stop("non-finite weights", model, AdamW(model.parameters()), match=match) == 2


def test_weights_that_the_last_update_makes_nan():
    model = Model()
    report = train(model, loss=lambda step: model() * (math.nan if step == 14 else 1), steps=15)
    assert "embed.weight" in warning("non-finite weights", report)


def test_a_nan_buffer_under_a_scaler_that_skips_every_step():
    model = Model()
    model.register_buffer("inv_freq", torch.full((16,), math.nan), persistent=False)

    def loss(_):
        return model.loss(model.body(model.embed.weight[:12].repeat(2, 1) * model.inv_freq)[None])

    settings = {"loss": loss, "scaler": torch.amp.GradScaler("cpu")}
    assert "inv_freq" in warning("non-finite loss", train(model, steps=10, **settings))
    assert stop("nan buffers and loss", model, steps=99, match="inv_freq", **settings) == 30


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
    assert "10 updates" in first_warning("stale optimizer", model, optimizer, model)


def test_a_head_that_was_replaced_after_the_optimizer_was_built():
    model = Model()
    optimizer = AdamW(model.parameters())
    model.head = nn.Linear(16, VOCAB + 4)
    assert "head.weight, head.bias," in warning("unheld", train(model, optimizer))


def test_missing_gradients():
    model = Model()
    warning("zeros", train(model, loss=lambda _: model().detach().requires_grad_()))


def test_zero_gradients_while_weight_decay_moves_the_weights():
    model = Model()
    optimizer = AdamW(model.parameters())
    assert "4 updates" in warning("zeros", train(model, optimizer, lambda _: model() * 0))
    assert "100 updates" in first_warning("zeros", model, optimizer, lambda: model() * 0)


@pytest.mark.parametrize("form", [lambda loss: loss, lambda loss: loss.square().sqrt()])
@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_weights_that_were_never_loaded_stop_the_run_at_its_first_update(form, rate):
    model = filled(0)
    assert (
        stop("zero gradients", model, SGD(model.parameters(), rate), lambda _: form(model())) == 1
    )


def test_a_detached_loss_is_explained_beside_torchs_error():
    model = Model()
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        train(model, loss=lambda _: model().detach())
    assert outcome(reported(caught.value.report)[0]) == ("stopped", "health", "detached loss")


def test_reentrant_checkpointing_after_frozen_embeddings():
    model = Model()
    model.embed.requires_grad_(False)
    model.body = checkpoint_wrapper(model.body, CheckpointImpl.REENTRANT)
    assert "body.0.weight" in warning("reentrant checkpointing", train(model, steps=1))
    model.head.requires_grad_(False).zero_grad()
    match = r"body\.0\.weight.*use_reentrant=False"
    assert stop("reentrant checkpointing", model, match=match) == 1


def test_parameters_that_a_hand_written_checkpoint_cuts_off_are_named():
    model = Model()
    model.embed.requires_grad_(False)
    model.body.forward = lambda x: checkpoint(model.body[0], x, use_reentrant=True)
    (finding,) = (f for f in train(model).findings if f.fix == "health")
    assert "body.0.weight" in finding.seen


def test_gradients_that_are_clipped_to_nothing():
    model = Model()
    report = train(model, before_step=lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0))
    assert "4 updates" in warning("still", report)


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
        (1100, 0.02, {}, True),
        (1100, 0.02, {"resuming": True}, False),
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


def test_weights_that_turn_nan_late_stop_the_run_soon_after_the_next_check():
    model = Model()

    def loss(step):
        return model() * (math.nan if step == 12 else 1)

    match = r"update 19: embed\.weight(?!.*upcast)"
    assert stop("non-finite weights", model, loss=loss, steps=100, match=match) == 21


def test_a_scaler_that_never_stops_skipping():
    model = Model()
    model.head.bias.register_hook(lambda gradient: gradient * math.inf)
    scaler = torch.amp.GradScaler("cpu")
    assert "100 updates" in warning("no step", train(model, scaler=scaler, steps=100))


@pytest.mark.parametrize(
    ("value", "topic"), [(0, "zero gradients"), (math.nan, "non-finite initial weights")]
)
def test_under_observe_a_stop_is_one_warning_and_the_run_is_the_same(value, topic):
    model, unpatched = filled(value), filled(value)
    optimizer = AdamW(model.parameters())
    warning(topic, train(model, optimizer, config={"mode": "observe"}, steps=35))
    train(unpatched, AdamW(unpatched.parameters()), config={"health": False}, steps=35)
    torch.testing.assert_close(
        model.state_dict(), unpatched.state_dict(), rtol=0, atol=0, equal_nan=True
    )
    assert not optimizer._optimizer_step_pre_hooks
    assert stop(topic, filled(value), config={"mode": "exact"}) == 1


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize(
    "broken", ["tensors.non_finite", "tensors.checksums", "observations.step_was_skipped"]
)
def test_a_check_that_fails_says_so_and_lets_the_run_go_on(broken, closure, monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr(f"fixkit.fixes.health.{broken}", lambda _: 1 / 0)
    model = Model()
    optimizer = SGD(model.parameters(), 0.1)
    report = train(model, optimizer, closure=closure)
    assert "ZeroDivisionError" in warning("fault: the health check", report)
    assert not optimizer._optimizer_step_pre_hooks
