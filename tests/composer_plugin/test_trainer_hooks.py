"""Metrics, evaluation and prediction keep their values, and make no full logits."""

import peft
import pytest
import torch
import torch.nn.functional as F
from composer import Algorithm, Callback, ComposerModel, Evaluator, Event
from composer.algorithms import EMA
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from torch import nn
from torch.testing import assert_close

from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from tests.composer_plugin.driver import OwnStep, loader, outcome_of, trainer_for, wrap
from tests.core.loss.support import Meter

LOGITS = 4 * (samples.LENGTH - 1) * samples.VOCAB


class HandWritten(ComposerModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.out = nn.Embedding(samples.VOCAB, 16), nn.Linear(16, samples.VOCAB)

    def forward(self, batch):
        return self.out(self.embedding(batch["input_ids"][:, :-1]).tanh())

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs.flatten(0, 1), batch["labels"][:, 1:].flatten())

    def eval_forward(self, batch, outputs=None):
        return self(batch) if outputs is None else outputs

    def get_metrics(self, is_train=False):
        return {"entropy": LanguageCrossEntropy(), "perplexity": LanguagePerplexity()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs, batch["labels"][:, 1:].contiguous())


class Metrics(Callback):
    def __init__(self):
        self.seen = []

    def batch_end(self, state, logger):
        self.seen.append(dict(state.train_metric_values))

    def eval_end(self, state, logger):
        self.seen.append(dict(state.eval_metric_values))


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return wrap(samples.llama(), peft_config=config, should_save_peft_only=False)


MODELS = {
    "logits": lambda: wrap(samples.llama()),
    "labels not shifted": lambda: wrap(samples.llama(), shift_labels=False),
    "tuple outputs": lambda: wrap(samples.llama(return_dict=False)),
    "LoRA": lora,
    "hand-written": HandWritten,
}


def measured(model, config, **arguments):
    metrics = Metrics()
    trainer = trainer_for(
        model,
        config,
        train_dataloader=loader(),
        eval_dataloader=loader(samples.rows(8)),
        eval_interval="2ba",
        max_duration="2ba",
        callbacks=metrics,
        **arguments,
    )
    with Meter() as meter:
        trainer.fit()
        trainer.eval(Evaluator(label="other", dataloader=loader(samples.rows(4, targets=[7]))))
    return outcome_of(trainer), metrics.seen, meter.largest


@pytest.mark.parametrize("name", MODELS)
def test_train_and_eval_metrics_are_unchanged_without_full_logits(name):
    config = {**CHUNKED, "loss": {"chunk_tokens": 8, "head": "out"}}
    unpatched, expected, before = measured(MODELS[name](), None)
    fixed, found, after = measured(MODELS[name](), config if name == "hand-written" else CHUNKED)
    assert [len(values) for values in expected] == [2] * 4
    assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert_same_weights(fixed, unpatched)
    assert before >= LOGITS > 2 * after
    assert not fixed.messages("warning")


def test_without_use_logits_a_metric_gets_the_whole_output():
    class OwnLoss(LanguageCrossEntropy):
        def update(self, output, labels):
            self.sum_loss += output["loss"]
            self.total_items += 1

    (unpatched, expected, before), (fixed, found, after) = (
        measured(wrap(samples.llama(), use_logits=False, metrics=[OwnLoss()]), config)
        for config in (None, CHUNKED)
    )
    assert_close(found, expected)
    assert_same_weights(fixed, unpatched)
    assert before >= LOGITS > 2 * after


def test_eval_and_predict_take_ragged_samples():
    rows = samples.rows(8, ragged=True)
    unpatched, fixed = (trainer_for(wrap(samples.llama()), config) for config in (None, CHUNKED))
    for call in (unpatched.eval, unpatched.predict):
        with pytest.raises(RuntimeError, match="equal size"):
            call(loader(rows))
    unpatched.eval(loader(rows, samples.pad))
    fixed.eval(loader(rows))
    assert_close(fixed.state.eval_metric_values, unpatched.state.eval_metric_values)
    expected, found = unpatched.predict(loader(rows, samples.pad)), fixed.predict(loader(rows))
    fixed.fit(train_dataloader=loader(), duration="1ba")  # Predictions outlive their weights.
    assert_close([each["logits"] for each in found], [each["logits"] for each in expected])


def test_a_callback_can_read_the_logits_after_the_update():
    class Reader(Callback):
        def batch_end(self, state, logger):
            seen.append(state.outputs.logits.logsumexp(-1).detach())

    seen = []
    for config in (None, CHUNKED):
        trainer = trainer_for(wrap(samples.llama()), config, callbacks=Reader())
        trainer.fit(train_dataloader=loader(), duration="2ba")
    assert_close(seen[2:], seen[:2])


def test_a_second_fit_brings_a_new_loader():
    ragged = samples.rows(8, ragged=True)
    trainer = trainer_for(wrap(samples.llama()), CHUNKED, device_train_microbatch_size=2)
    trainer.fit(train_dataloader=loader(), duration="1ep")
    trainer.fit(train_dataloader=loader(ragged), eval_dataloader=loader(ragged), duration="1ep")
    right = plain_loop(Job(rows=samples.rows() + ragged, steps=6))
    assert_same_weights(outcome_of(trainer), right)


def test_a_callback_may_bring_a_new_loader():
    ragged = samples.rows(8, ragged=True)

    class Curriculum(Callback):
        def epoch_end(self, state, logger):
            state.set_dataloader(loader(ragged), "train")

    trainer = trainer_for(wrap(samples.llama()), CHUNKED, callbacks=Curriculum())
    trainer.fit(train_dataloader=loader(), duration="2ep")
    right = plain_loop(Job(rows=samples.rows() + ragged, steps=6))
    assert_same_weights(outcome_of(trainer), right)


def test_an_average_of_the_weights_is_evaluated_as_without_fixkit():
    (unpatched, expected, _), (fixed, found, _) = (
        measured(wrap(samples.llama()), config, algorithms=[EMA("1ba", update_interval="1ba")])
        for config in (None, CHUNKED)
    )
    assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert_same_weights(fixed, unpatched)
    assert not fixed.messages("warning")


def divergence(student, teacher, batch):
    output = student(**batch)
    with torch.no_grad():
        wanted = F.softmax(teacher(batch["input_ids"]).logits / 2, -1)
    return (
        output.loss + F.kl_div(F.log_softmax(output.logits / 2, -1), wanted, reduction="sum") / 96
    )


@pytest.mark.parametrize("holder", ["model", "algorithm"])
def test_a_teacher_is_chunked_and_otherwise_left(holder):
    class Distil(Algorithm):
        def match(self, event, state):
            return event is Event.INIT

        def apply(self, event, state, logger):
            pass

    def run(config):
        teacher = samples.llama(seed=1).half().requires_grad_(False)
        model = OwnStep(samples.llama(), lambda student, batch: divergence(student, teacher, batch))
        distil = Distil()
        (model if holder == "model" else distil).teacher = teacher
        trainer = trainer_for(model, config, algorithms=[distil])
        with Meter() as meter:
            trainer.fit(train_dataloader=loader(), duration="2ba")
        assert_close(
            teacher.state_dict(), samples.llama(seed=1).half().state_dict(), rtol=0, atol=0
        )
        return outcome_of(trainer), meter.largest

    (unpatched, before), (fixed, after) = run(None), run(CHUNKED)
    assert_same_weights(fixed, unpatched)
    assert before >= LOGITS > 2 * after
    assert not fixed.messages("warning")
