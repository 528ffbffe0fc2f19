"""The private names of Lightning that the plugin needs, and what it says when one has moved."""

import lightning as L
import pytest
from transformers import DataCollatorForSeq2Seq

from fixkit.testing import CHUNKED, Job, assert_same_weights, samples
from fixkit_lightning import FixKit, private_api
from tests.lightning_plugin import driver, test_fabric

MOVED = "Lightning has moved a private name: see {} in fixkit_lightning/private_api.py."


def test_the_private_names_of_a_trainer():
    class Probe(L.Callback):
        def setup(self, trainer, *_, **__):
            assert loader in private_api.given_loaders(trainer), MOVED.format("given_loaders")
            assert private_api.can_read_given_loaders(trainer), MOVED.format(
                "can_read_given_loaders"
            )

        def on_before_backward(self, trainer, *_):
            is_last.append(private_api.is_last_microbatch(trainer))

    is_last, job = [], Job(accumulate=3, steps=2)
    driver.train(job, data=(loader := driver.loader(job)), callbacks=[Probe()])
    assert is_last == [False, False, True, True], MOVED.format("is_last_microbatch")


def about_to_fit(strategy):
    """Return the warnings of a trainer on two ranks, as it starts. No process is launched."""
    trainer = driver.trainer(Job(), strategy=strategy, devices=2, callbacks=[fix := FixKit()])
    trainer.strategy.connect(module := driver.Module(Job()))
    trainer.state.fn = "fit"
    fix.setup(trainer, module, "fit")
    return [finding for finding in fix.report.findings if finding.status == "warning"]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_fork"])
def test_the_private_names_of_a_strategy_and_its_launcher(strategy):
    assert not about_to_fit(strategy), MOVED.format("missing")


def test_a_launcher_that_has_moved_is_named(monkeypatch):
    monkeypatch.setattr(private_api, "LAUNCHER", "moved")
    warnings = about_to_fit("ddp_spawn")
    assert [warning.fix for warning in warnings] == ["init", "tokenizer", "precision"]
    assert all(warning.topic == "launcher" and "2.6" in warning.message for warning in warnings)


def test_a_method_that_the_strategy_has_lost_is_named(monkeypatch):
    monkeypatch.delattr(L.pytorch.strategies.Strategy, "process_dataloader")
    (warning,) = about_to_fit("ddp")
    assert (warning.fix, warning.topic) == ("collate", "process_dataloader")


def test_a_method_that_only_fsdp_needs_is_missed_only_there(monkeypatch):
    monkeypatch.delattr(L.pytorch.strategies.Strategy, "tensor_init_context")
    assert not about_to_fit("ddp")
    lost = private_api.missing(driver.trainer(Job()), "fsdp")
    assert [warning.fix for warning in lost] == ["init", "tokenizer", "precision"]


def test_without_the_given_loaders_their_tokenizer_is_checked_late(monkeypatch):
    collator = DataCollatorForSeq2Seq(samples.tokenizer(pad=False))
    job = driver.ragged(CHUNKED, tokenizer=None, collate_fn=collator, steps=1)
    monkeypatch.setattr(private_api, "DATA_SOURCE", "_moved")
    fixed = driver.train(job)
    assert fixed.statuses("tokenizer") == {"fixed", "warning"}
    assert ("tokenizer", "tokenizer", "late tokenizer") in driver.warned_of(fixed.report)


def test_the_private_names_of_a_fabric(monkeypatch):
    found, find = [], private_api.fabric_under_construction
    monkeypatch.setattr(private_api, find.__name__, lambda: found.append(find()) or found[-1])
    fabric = test_fabric.make(callbacks=(callback := FixKit()))
    assert found == [(fabric, [callback])], MOVED.format(find.__name__)


def test_without_knowing_the_last_microbatch_the_gradients_are_left_alone(monkeypatch):
    monkeypatch.setattr(private_api, "is_last_microbatch", lambda trainer: None)
    unpatched, fixed = (driver.train(Job(config, accumulate=2)) for config in (None, CHUNKED))
    assert_same_weights(fixed, unpatched)
    assert ("loss", "loss", "last microbatch") in driver.warned_of(fixed.report)


@pytest.mark.parametrize("fix", ["init", "precision", "collate"])
def test_without_its_constructor_a_fabric_is_attached_late(fix, monkeypatch):
    monkeypatch.setattr(private_api, "fabric_under_construction", lambda: (None, []))
    test_fabric.loop(test_fabric.make(callbacks=(callback := FixKit(**CHUNKED))), Job(steps=1))
    assert driver.statuses(callback.report, fix) == {"warning"}
    assert "fixed" in driver.statuses(callback.report, "loss")


@pytest.mark.parametrize("moved", [False, True])
def test_a_loader_that_comes_before_the_model_waits_only_where_torch_allows(moved, monkeypatch):
    if moved:
        monkeypatch.setattr(private_api, "START_ITERATION", "_moved")
    loader = driver.loader(Job())
    test_fabric.make(callbacks=FixKit(**CHUNKED)).setup_dataloaders(loader)
    assert (loader.collate_fn is not samples.stack) == moved
