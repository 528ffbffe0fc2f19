"""The private names of Lightning that the plugin needs, and what it says when one has moved."""

import lightning as L
import pytest
from transformers import DataCollatorForSeq2Seq

from fixkit.testing import CHUNKED, Job, assert_same_weights, samples
from fixkit_lightning import FixKit, seams
from tests.lightning_plugin import driver, test_fabric

MOVED = "Lightning has moved a private name: see {} in fixkit_lightning/seams.py."


def test_the_seams_of_a_trainer():
    class Probe(L.Callback):
        def setup(self, trainer, *_, **__):
            assert loader in seams.given_loaders(trainer), MOVED.format("given_loaders")
            assert seams.shows_given_loaders(trainer), MOVED.format("shows_given_loaders")

        def on_before_backward(self, trainer, *_):
            closes.append(seams.closes_window(trainer))

    closes, job = [], Job(accumulate=3, steps=2)
    driver.train(job, data=(loader := driver.loader(job)), callbacks=[Probe()])
    assert closes == [False, False, True, True], MOVED.format("closes_window")


def about_to_fit(strategy):
    """Return the warnings of a trainer on two ranks, as it starts. No process is launched."""
    trainer = driver.trainer(Job(), strategy=strategy, devices=2, callbacks=[fix := FixKit()])
    trainer.strategy.connect(module := driver.Module(Job()))
    trainer.state.fn = "fit"
    fix.setup(trainer, module, "fit")
    return [finding for finding in fix.report.findings if finding.status == "warning"]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_the_seams_of_a_strategy_and_its_launcher(strategy):
    assert not about_to_fit(strategy), MOVED.format("missing")


def test_a_launcher_that_has_moved_is_named(monkeypatch):
    monkeypatch.setattr(seams, "LAUNCHER", "moved")
    warnings = about_to_fit("ddp_spawn")
    assert [warning.fix for warning in warnings] == ["init", "tokenizer", "precision"]
    assert all("Lightning 2.6 is tested" in warning.message for warning in warnings)


def test_a_method_that_the_strategy_has_lost_is_named(monkeypatch):
    monkeypatch.delattr(L.pytorch.strategies.Strategy, "process_dataloader")
    (warning,) = about_to_fit("ddp")
    assert warning.fix == "collate"
    assert "process_dataloader is gone" in warning.message


def test_without_the_given_loaders_their_tokenizer_is_met_late(monkeypatch):
    collator = DataCollatorForSeq2Seq(samples.tokenizer(pad=False))
    job = driver.ragged(CHUNKED, tokenizer=None, collate_fn=collator, steps=1)
    monkeypatch.setattr(seams, "DATA_SOURCE", "_moved")
    fixed = driver.train(job)
    assert fixed.statuses("tokenizer") == {"fixed", "warning"}
    assert "checked late" in fixed.messages("warning")


def test_the_seam_of_a_fabric(monkeypatch):
    found, seam = [], seams.fabric_under_construction
    monkeypatch.setattr(seams, seam.__name__, lambda: found.append(seam()) or found[-1])
    fabric = test_fabric.make(callbacks=(callback := FixKit()))
    assert found == [(fabric, [callback])], MOVED.format(seam.__name__)


def test_without_the_end_of_a_window_the_gradients_are_left_alone(monkeypatch):
    monkeypatch.setattr(seams, "closes_window", lambda trainer: None)
    stock, fixed = (driver.train(Job(config, accumulate=2)) for config in (None, CHUNKED))
    assert_same_weights(fixed, stock)
    assert "not weighted by their tokens. Lightning 2.6 is tested." in fixed.messages("warning")


@pytest.mark.parametrize("fix", ["init", "precision", "collate"])
def test_without_its_seam_a_fabric_is_met_late(fix, monkeypatch):
    monkeypatch.setattr(seams, "fabric_under_construction", lambda: (None, []))
    test_fabric.loop(test_fabric.make(callbacks=(callback := FixKit(**CHUNKED))), Job(steps=1))
    assert driver.statuses(callback.report, fix) == {"warning"}
    assert "fixed" in driver.statuses(callback.report, "loss")
