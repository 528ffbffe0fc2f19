"""Where a Trainer's model, data and tokenizer come from, and what happens to them on the way."""

import functools
import re

import lightning as L
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_run, assert_same_weights, plain_loop, samples
from fixkit.testing.samples import ADAM
from fixkit_lightning import FixKit
from tests.core.loss.support import Meter
from tests.lightning_plugin import driver
from tests.lightning_plugin.bigram import Bigram
from tests.lightning_plugin.driver import outcome, ragged, statuses


class Data(L.LightningDataModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.batch_size = job, job.batch_size

    def train_dataloader(self):
        return DataLoader(self.job.rows, self.batch_size, collate_fn=self.job.collate_fn)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Evaluated(driver.Module):
    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, index, dataloader_idx=0):
        return self.model(**batch).logits


def test_a_data_module_with_validation():
    job = ragged(CHUNKED)
    assert_same_run(driver.train(job, Evaluated, Data(job)), plain_loop(ragged()))


@pytest.mark.parametrize("combine", [dict, CombinedLoader])
def test_several_loaders(combine):
    class Both(driver.Module):
        def loss(self, batches):
            return (self.model(**batches["a"]).loss + self.model(**batches["b"]).loss) / 2

    job = ragged({**CHUNKED, **driver.FILL})
    data = combine({"a": driver.loader(job), "b": driver.loader(job)})
    assert_same_run(driver.train(job, Both, data), plain_loop(ragged()))


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_gives_the_unpatched_results(stage):
    def run(job, callbacks):
        evaluate = getattr(driver.trainer(job, callbacks=callbacks), stage)
        with Meter() as meter:
            return evaluate(Evaluated(job), [driver.loader(job)] * 2), meter.largest

    unpatched, before = run(ragged(collate_fn=samples.pad), [])
    fill = driver.FILL if stage == "predict" else {}  # Predictions cannot be run apart.
    fixed, after = run(ragged(), [callback := FixKit(**CHUNKED, **fill)])
    assert_close(fixed, unpatched)
    assert statuses(callback.report, "collate") == {"fixed"}
    assert stage == "predict" or after < before


class BuiltLate(driver.Module):
    def __init__(self, job):
        super().__init__(job)
        del self.model

    def configure_model(self):
        self.model = self.job.model


@pytest.mark.parametrize("way", ["callback", "apply"])
def test_a_model_that_is_built_in_configure_model(way):
    samples.llama().save_pretrained("base")
    with torch.device("meta"):
        job = ragged(model=samples.llama())
    config = {"loss": {"chunk_tokens": 8, "head": "lm_head"}, "init": {"weights": "base"}}
    module, callbacks = BuiltLate(job), [FixKit(**config)] if way == "callback" else []
    report = callbacks[0].report if callbacks else fixkit.apply(module, config)
    driver.trainer(job, callbacks=callbacks).fit(module, driver.loader(job))
    assert_same_run(outcome(module), plain_loop(ragged()))
    assert statuses(report, "init") == statuses(report, "loss") == {"fixed"}


def test_testing_after_fitting_keeps_the_trained_weights():
    samples.llama().save_pretrained("base")
    job, config = Job(), {**CHUNKED, "init": {"weights": "base"}}
    module = Evaluated(job)
    driver.trainer(job, callbacks=[FixKit(**config)]).fit(module, driver.loader(job))
    driver.trainer(job, callbacks=[FixKit(**config)]).test(module, driver.loader(job))
    assert_same_weights(outcome(module), plain_loop(Job()))


def pad_with(rows, tokenizer):
    return transformers.DataCollatorForSeq2Seq(tokenizer)(rows)


@pytest.mark.parametrize("place", ["data module", "collator", "partial", "late loader", "apply"])
def test_the_tokenizer_is_found(place):
    tokenizer = samples.tokenizer(pad=False)
    tokenizer.add_tokens(["<turn>"])
    collators = {
        "collator": transformers.DataCollatorForSeq2Seq(tokenizer),
        "late loader": transformers.DataCollatorForSeq2Seq(tokenizer),
        "partial": functools.partial(pad_with, tokenizer=tokenizer),
    }
    job = ragged(tokenizer="a name", model=samples.llama(pad_token_id=None), **ADAM)
    job.collate_fn = collators.get(place, lambda rows: pad_with(rows, tokenizer))
    job.rows[0]["input_ids"][0] = samples.VOCAB
    data = Data(job) if place in ("data module", "late loader") else driver.loader(job)
    if place == "data module":
        data.tokenizer = tokenizer
    trainer = driver.trainer(job)
    report = fixkit.apply(trainer, CHUNKED, tokenizer=tokenizer if place == "apply" else None)
    trainer.fit(driver.Module(job), data)
    assert "fixed" in statuses(report, "tokenizer")
    table = job.model.get_input_embeddings().weight
    assert trainer.optimizers[0].state[table]["exp_avg"][samples.VOCAB].any()


def dtypes(module):
    return {parameter.dtype for parameter in module.parameters()}


def test_16_true_with_adam():
    def job(config):
        return Job(config, optimizer="adamw", lr=1e-2, eps=1e-8)

    unpatched, fixed = (driver.train(job(c), precision="16-true") for c in (None, CHUNKED))
    assert unpatched.weights["model.embed_tokens.weight"].isnan().any()
    right = job(None)
    right.model.half().float()
    assert_close(fixed.losses, plain_loop(right).losses, rtol=1e-3, atol=0)
    assert fixed.statuses("precision") == {"fixed"}


def test_16_true_with_sgd_is_left_alone():
    unpatched, fixed = (
        driver.train(Job(c), precision="16-true") for c in (None, {"report": False})
    )
    assert_close(fixed.weights, unpatched.weights, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["16-true", "32-true"])
def test_a_resumed_fp16_model_gets_its_weights_unrounded(precision):
    def train(**more):
        job = Job(CHUNKED, samples.llama().half(), eps=1e-8, **ADAM, **more)
        return driver.train(job, precision=precision)

    resumed = train(steps=8, resume_from=train(save_to="saved").checkpoint)
    assert_close(resumed.weights, train(steps=8).weights, rtol=0, atol=0)


def test_a_teacher_that_no_optimizer_holds_stays_fp16():
    job = Job(model=samples.llama().half(), scaler=True)
    module = driver.Module(job)
    module.teacher = samples.llama(seed=1).half().eval()
    driver.trainer(job, callbacks=[FixKit(**CHUNKED)]).fit(module, driver.loader(job))
    assert (dtypes(module.model), dtypes(module.teacher)) == ({torch.float32}, {torch.float16})


def test_fp16_layers_that_are_unfrozen_later_are_upcast():
    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.model.model)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.model.model, optimizer)

    def train(config):
        model = samples.llama().half()
        job = Job(config, model, scaler=True, steps=6, held=list(model.lm_head.parameters()))
        return driver.train(job, callbacks=[Unfreeze()]).weights

    weights, start = train(CHUNKED), samples.llama().half().float().state_dict()
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    assert not any(torch.equal(weights[name], start[name]) for name in weights)


@pytest.mark.parametrize("config", [CHUNKED, {"report": False}], ids=["chunked", "whole"])
def test_a_compiled_module(config):
    """With logits too small to chunk, the compiled graph hides the count of label tokens."""

    class Compiled(driver.Module):
        def training_step(self, batch):
            return self.model(**batch).loss

    def job():
        return Job(model=Bigram(), batch_size=2, accumulate=2, steps=2)

    module = Compiled(job())
    report = fixkit.apply(compiled := torch.compile(module, backend="aot_eager"), config)
    try:
        driver.trainer(job()).fit(compiled, driver.loader(job()))
    finally:
        torch.compiler.reset()
    right = plain_loop(job()) if config is CHUNKED else driver.train(job())
    assert_same_weights(outcome(module), right)
    assert statuses(report, "loss") == {"fixed" if config is CHUNKED else "not_needed"}


def test_the_tuner_runs_its_trials_and_leaves_no_trace():
    job = ragged(batch_size=2, accumulate=2)
    module, data, callback = driver.Module(job), Data(job), FixKit(**CHUNKED)
    tuner = Tuner(trainer := driver.trainer(job, callbacks=[callback]))
    tuner.lr_find(module, data, max_lr=1e30, num_training=6, update_attr=False)
    assert tuner.scale_batch_size(module, datamodule=data, max_trials=2, steps_per_trial=1) == 4
    data.batch_size = 2
    trainer.fit(module, data)
    assert_same_weights(outcome(module), plain_loop(ragged(batch_size=2, accumulate=2)))
    assert not outcome(module, callback.report).messages("warning")


def test_a_metric_is_taken_neither_for_a_head_nor_for_the_teacher():
    """A torchmetrics module compares equal to anything."""
    module, teacher = driver.Module(Job()), samples.llama(1).requires_grad_(False)
    module.perplexity = torchmetrics.text.Perplexity()
    session = fixkit.Session(CHUNKED)
    session.fix(session.describe(module, companions=[("teacher", teacher)]))
    teacher(**samples.stack(samples.rows(2)))
    assert "Perplexity" not in str(session.report)
    (head,) = (finding for finding in session.report.findings if "teacher" in finding.topic)
    assert re.search(r"\b8\b", head.message)  # The size of the chunks that have run.
