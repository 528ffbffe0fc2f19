"""Each way in which the Trainer, or its user, divides a loss."""

import pytest
import torch
import transformers
from torch import nn

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_weights, differ, plain_loop, samples
from tests.hf import driver, tiny

ACCUMULATED = {"batch_size": 1, "accumulate": 4, "steps": 2}


class TakesNoCount(transformers.LlamaForCausalLM):
    """The Trainer divides the mean of such a model by the number of microbatches."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask, labels=labels)


def takes_no_count():
    model = samples.llama()
    model.__class__ = TakesNoCount
    model.loss_type = "ForCausalLM"
    return model


def by_hand(model, batch):
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    total = nn.functional.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
    return total / (labels >= 0).sum()


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (takes_no_count, None),
        (samples.llama, lambda model, batch: model(**batch).loss / 4),
        (samples.llama, by_hand),  # Two microbatches have 4 label tokens, and 4 make an update.
    ],
    ids=["by the trainer", "by the step", "by a count that looks the same"],
)
def test_a_division_by_the_number_of_microbatches(model, loss):
    right = plain_loop(Job(**ACCUMULATED))
    assert differ(driver.train(Job(None, model(), loss=loss, **ACCUMULATED)), right)
    assert_same_weights(
        fixed := driver.train(Job(CHUNKED, model(), loss=loss, **ACCUMULATED)), right
    )
    assert not fixed.messages("warning")


def test_activations_that_are_offloaded_for_the_whole_step_are_not_read():
    class Offloading(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], list.pop):
                return super().training_step(*args, **kwargs)

    def train(config):
        settings = {"gradient_accumulation_steps": 2, "max_steps": 1}
        trainer = tiny.trainer(tiny.llama(), Offloading, settings)
        report = config and fixkit.apply(trainer, config)
        trainer.train()
        return tiny.outcome(trainer), report

    (unpatched, _), (fixed, report) = train(None), train({"report": False})
    tiny.assert_same_run(fixed, unpatched)
    assert tiny.UNWEIGHTED in tiny.warned_of(report)


def test_a_training_step_that_the_script_wraps_is_weighted_once():
    def train(wraps):
        trainer = tiny.trainer(takes_no_count(), args={"gradient_accumulation_steps": 3})
        report = fixkit.apply(trainer, tiny.CHUNKED)
        if wraps:
            step = trainer.training_step
            trainer.training_step = lambda *args, **kwargs: step(*args, **kwargs)
        trainer.train()
        assert not tiny.warned_of(report)
        return tiny.outcome(trainer)

    torch.testing.assert_close(train(wraps=True), train(wraps=False), rtol=0, atol=0)
