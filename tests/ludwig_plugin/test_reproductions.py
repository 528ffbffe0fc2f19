"""If Ludwig no longer has a fault, drop its reproduction, patch and row in upstreaming.md."""

import contextlib

import pytest
import torch
from ludwig.api import LudwigModel
from ludwig.callbacks import Callback

from examples.reproductions import in_ludwig
from examples.reproductions.in_ludwig import LONG, SHORT, WORDS, base, llama, patched, train
from fixkit_ludwig import attach
from tests import reproductions
from tests.ludwig_plugin import tiny
from tests.reproductions import assert_close, gpt2, one_at_a_time, weights_after


class TestReproductions(reproductions.Reproductions):
    script, section, package = in_ludwig, "Ludwig", "ludwig"
    absent = frozenset({"init"} if tiny.IS_OLD else ())  # Ludwig 0.10 can load what it saves.

    @contextlib.contextmanager
    def patch_classes(self):
        with reproductions.restoring(LudwigModel):
            attach.patch_class(LudwigModel)
            yield


def whole(prompt, answer):
    prompt, answer = ([WORDS.index(word) for word in text.split()] for text in (prompt, answer))
    labels = [-100] * len(prompt) + [*answer, 2]
    return {"input_ids": torch.tensor([*prompt, *answer, 2]), "labels": torch.tensor(labels)}


def test_the_loss_patch_keeps_the_weights_and_the_metrics():
    class Metrics(Callback):
        def on_batch_end(self, trainer, *_, **__):
            metrics.append(trainer.model.get_metrics()["answer"])

    def run():
        with base(gpt2()) as folder:
            train(folder, [LONG] * 10 + [SHORT] * 2, Metrics(), batch_size=12)

    metrics = []
    assert_close(weights_after(run, patched("loss")), weights_after(run))
    assert metrics[0] == pytest.approx(metrics[1], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "roles", "texts"),
    [
        ("tokenizer", {"bos_token": None}, [("w3", "w4 w9"), ("w3 w4 w5 w6", "w7")]),
        ("collate", {"pad_token": "</s>"}, [("w3 </s> w4 w5", "w6"), ("w7 w8", "w9 </s> w3")]),
        ("padding", {"pad_token": "w511"}, [("w3", "w4 w9"), ("w3 w4 w5 w6", "w7")]),
    ],
)
def test_a_patch_of_the_tokens_equals_whole_samples_one_at_a_time(name, roles, texts):
    with base(**roles) as folder:
        actual = weights_after(lambda: train(folder, texts * 2, batch_size=4), patched(name))
    assert_close(actual, one_at_a_time(llama(), [whole(*text) for text in texts]))


def test_the_accumulation_patch_equals_one_batch_in_every_update():
    def run(size):
        with base(gpt2()) as folder:
            samples = [LONG, SHORT, SHORT, SHORT, LONG]  # The second update is short.
            train(folder, samples, batch_size=size, gradient_accumulation_steps=3 // size)

    actual = weights_after(lambda: run(1), patched("accumulation"))
    assert_close(actual, weights_after(lambda: run(3)))


def test_the_health_patch_stops_a_run_that_diverges():
    class Diverge(Callback):
        def on_batch_end(self, trainer, *_, **__):
            trainer.model.model.lm_head.weight.data.fill_(torch.nan)

    with patched("health"), base() as folder, pytest.raises(FloatingPointError):
        train(folder, [LONG] * 10, Diverge())
