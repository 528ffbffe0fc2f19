"""Each way in which Composer scales the loss of a batch, reruns it or ends it."""

import pytest
import torch
from composer import Callback, DataSpec
from composer.algorithms import SAM

import fixkit
from fixkit.testing import (
    CHUNKED,
    Job,
    assert_same_run,
    assert_same_weights,
    differ,
    plain_loop,
    samples,
)
from fixkit_composer import FixKit
from tests.composer_plugin import driver, shims
from tests.composer_plugin.driver import loader, outcome_of, reported, trainer_for, wrap

ACCUMULATING = {"batch_size": 1, "accumulate": 4, "steps": 2}


class RunsOutOfMemory(Callback):
    """Raises CUDA's error in the second microbatch, when there are gradients already."""

    def __init__(self, most):
        self.most, self.count = most, 0

    def before_train_batch(self, state, logger):
        self.count = 0

    def before_forward(self, state, logger):
        self.count += 1
        size = state.device_train_microbatch_size
        if size > self.most and (self.count == 2 or size == state.train_dataloader.batch_size):
            raise RuntimeError("CUDA out of memory")


def count_label_tokens(batch):
    return {"total": batch["labels"].numel(), "loss_generating": int((batch["labels"] >= 0).sum())}


@pytest.mark.parametrize("count", [None, count_label_tokens], ids=["all tokens", "label tokens"])
def test_accumulating_on_tokens_is_normalised_once(count):
    def train(config):
        spec = DataSpec(loader(), get_num_tokens_in_batch=count)
        job = Job(config, **ACCUMULATING)
        return driver.train(job, train_dataloader=spec, accumulate_train_batch_on_tokens=True)

    forced = {**CHUNKED, "loss": {**CHUNKED["loss"], "weigh_by_tokens": True}}
    right, unpatched, fixed = plain_loop(Job(**ACCUMULATING)), train(None), train(forced)
    assert differ(unpatched, right) == (count is None)
    assert_same_weights(train(CHUNKED), unpatched)  # The user's flag outranks the default.
    assert_same_weights(fixed, right)
    assert ("loss.weigh_by_tokens" in reported(fixed.report, "fixed")) == (count is None)


def test_a_batch_that_is_rerun_counts_once():
    """Shims: ``PosingAsGPU``, and a callback that raises CUDA's error."""
    fixed = driver.train(
        Job(CHUNKED, **ACCUMULATING),
        device=shims.PosingAsGPU(),
        precision="fp32",
        device_train_microbatch_size="auto",
        callbacks=[RunsOutOfMemory(most=1)],
    )
    assert_same_weights(fixed, plain_loop(Job(**ACCUMULATING)))
    assert not fixed.messages("warning")


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss: {"total": loss, "twice": 2 * loss},
        lambda loss: {"own": loss},
        lambda loss: [loss],
    ],
    ids=["total", "dict", "list"],
)
def test_the_loss_may_come_in_a_container(pack):
    def job(config):
        return Job(config, loss=lambda model, batch: pack(model(**batch).loss), **ACCUMULATING)

    fixed = driver.train(job(CHUNKED))
    assert_same_weights(fixed, plain_loop(Job(**ACCUMULATING)))
    assert fixed.losses[0] == pytest.approx(driver.train(job(None)).losses[0])


def test_several_losses_are_left_alone():
    def two(model, batch):
        return model(**batch).loss, model.lm_head.weight.square().mean()

    unpatched, fixed = (
        driver.train(Job(config, loss=two, **ACCUMULATING)) for config in (None, CHUNKED)
    )
    assert_same_run(fixed, unpatched)
    assert "loss.weigh_by_tokens" in reported(fixed.report, "not_needed")


def test_a_term_that_a_callback_adds_at_the_last_moment_is_seen():
    class Penalty(Callback):
        def before_backward(self, state, logger):
            state.loss = state.loss + state.model.model.lm_head.weight.square().mean()

    unpatched, fixed = (
        driver.train(Job(c, **ACCUMULATING), callbacks=[Penalty()]) for c in (None, CHUNKED)
    )
    assert_same_weights(fixed, unpatched)
    assert "loss.weigh_by_tokens" in reported(fixed.report, "not_needed")


def test_an_optimizer_may_run_the_batch_twice():
    def train(config, size):
        model = wrap(samples.llama())
        trainer = trainer_for(model, config, algorithms=[SAM()], device_train_microbatch_size=size)
        trainer.fit(train_dataloader=loader(), duration="2ba")
        return outcome_of(trainer)

    assert_same_weights(train(CHUNKED, 1), train(None, 4))


def test_watchers_get_every_call_and_hear_of_errors():
    calls = []

    class Watcher(fixkit.StepWatcher):
        @fixkit.hookimpl
        def fixkit_watch_steps(self, run):
            return self

        def before_backward(self, microbatch):
            calls.append((microbatch.share, microbatch.last))

        def after_update(self):
            calls.append("update")

        def on_error(self, error):
            calls.append(type(error))

        def close(self):
            calls.append("close")

    def fail(module, arguments):
        raise KeyboardInterrupt

    model = wrap(samples.llama())
    trainer = trainer_for(model, algorithms=[FixKit(**CHUNKED)], device_train_microbatch_size=3)
    fixkit.Session.of(model).plugins.register(Watcher())
    trainer.fit(train_dataloader=loader(), duration="1ba")
    model.register_forward_pre_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(duration="1ba")
    assert calls == [(0.75, False), (0.25, True), "update", "close", KeyboardInterrupt, "close"]


def test_a_scaler_that_fit_turns_on_gets_fp32_weights():
    """Shims: ``AnyPrecision``, and a scaler for the CPU."""

    class Scaler(Callback):
        def fit_start(self, state, logger):
            state.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def train(config):
        model = wrap(samples.llama().half())
        trainer = trainer_for(model, config, device=shims.AnyPrecision(), callbacks=Scaler())
        trainer.fit(train_dataloader=loader(), duration="2ba", precision="amp_fp16")
        return outcome_of(trainer)

    with pytest.raises(ValueError, match="Attempting to unscale FP16"):
        train(None)
    rounded = samples.llama()
    for parameter in rounded.parameters():
        parameter.data = parameter.data.half().float()
    assert_same_weights(train(CHUNKED), plain_loop(Job(model=rounded, steps=2)))
