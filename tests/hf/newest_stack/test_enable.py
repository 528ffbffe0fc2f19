"""``fixkit.enable()`` in a process that has imported its frameworks already."""

import sys

import pytest

from tests.processes import run

SCRIPT = """
import torch, fixkit
from accelerate import Accelerator
from lightning import Fabric, Trainer as LightningTrainer
from transformers import Trainer
from tests.hf import tiny

def reached():
    trainer = tiny.trainer(tiny.llama(), Trainer)
    prepared = Accelerator(cpu=True).prepare(tiny.llama())
    callbacks = LightningTrainer(accelerator="cpu", barebones=True).callbacks
    Fabric(accelerator="cpu").setup(model := tiny.llama())
    sessions = [fixkit.Session.of(each) for each in (trainer, prepared, model)]
    sizes = [session and session.config.loss.chunk_tokens for session in sessions]
    print(*sizes, sum(type(each).__name__ == "FixKit" for each in callbacks))

reached()
fixkit.enable({"loss": {"chunk_tokens": 1}})
reached()
first = vars(Trainer)["__init__"], vars(Accelerator)["prepare"]
fixkit.enable({"loss": {"chunk_tokens": 2}})
reached()
assert first[0] is vars(Trainer)["__init__"] and first[1] is vars(Accelerator)["prepare"]
"""


@pytest.mark.slow
def test_each_trainer_is_reached_once_with_the_last_config():
    lines = run(sys.executable, "-c", SCRIPT).stdout.splitlines()
    assert lines == ["None None None 0", "1 1 1 1", "2 2 2 1"]
