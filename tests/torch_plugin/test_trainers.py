"""A framework that has the run is left to its own plugin."""

import lightning.fabric
import pytest
import torch
import transformers

import fixkit
from fixkit.testing import Job, samples
from fixkit.testing.checks.hooks import recording
from tests.hf import tiny
from tests.torch_plugin.driver import enabled, report_of


def with_trainer(model, optimizer, fixed):
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(**tiny.settings(max_steps=2)),
        samples.stack,
        samples.rows(),
        optimizers=(optimizer, None),
    )
    if fixed:
        fixkit.apply(trainer)
    trainer.train()


def with_fabric(model, optimizer, fixed):
    fabric = lightning.fabric.Fabric(accelerator="cpu")
    model, optimizer = fabric.setup(model, optimizer)
    fabric.backward(model(**samples.stack(Job().rows)).loss)
    optimizer.step()


@pytest.mark.parametrize("tried_first", [False, True])
@pytest.mark.parametrize("train", [with_trainer, with_fabric])
def test_the_steps_are_watched_and_reported_once(train, tried_first, monkeypatch, capsys):
    recorder = recording(monkeypatch)
    with enabled({}):
        model = samples.llama()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if tried_first:
            model(**samples.stack(samples.rows()))
            recorder.calls.clear()
        train(model, optimizer, fixed=True)
    assert recorder.calls.count("fixkit_watch_steps") == 1
    assert capsys.readouterr().err.count("fixkit report") == 1
    assert not report_of(model).summary["needs_attention"]


def test_a_trainer_that_has_no_fixkit_is_no_plain_loop():
    with enabled({}):
        model = samples.llama()
        with_trainer(model, torch.optim.SGD(model.parameters(), 0.1), fixed=False)
    assert report_of(model) is None
