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
    assert tiny.UNWEIGHTED not in tiny.warned_of(report)


def weighting(report):
    return [found for found in report.findings if found.setting == "loss.weigh_by_tokens"]


def one_update(model, config, size, flags=None):
    settings = {"optim": "sgd", "max_grad_norm": 1e9, "learning_rate": 0.5, "max_steps": 1}
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    trainer = tiny.trainer(model, args={**settings, **sizes}, train_dataset=tiny.rows(8))
    vars(trainer).update(flags or {})
    report = config and fixkit.apply(trainer, config)
    trainer.train()
    return tiny.outcome(trainer), report


@pytest.mark.parametrize("build", [tiny.t5, tiny.bert])
def test_a_model_s_own_mean_is_weighted_and_a_change_of_scale_is_stated(build):
    def model():
        model = build()
        model.train = lambda mode=True: nn.Module.train(model, False)  # No dropout.
        return model

    (whole_loss, _, right), _ = one_update(model(), None, 8)
    (logged, _, weights), report = one_update(model(), {"report": False}, 1)
    torch.testing.assert_close(weights, right, rtol=1e-4, atol=1e-5)
    (found,) = weighting(report)
    assert (found.status, found.effect) == ("fixed", "changed_result")
    assert ("1/8" in found.message) == bool(logged > 4 * whole_loss)


def test_a_trainer_that_is_right_is_left_bit_for_bit_and_without_a_word():
    unpatched, _ = one_update(tiny.llama(), None, 1)
    fixed, report = one_update(tiny.llama(), {"report": False}, 1)
    torch.testing.assert_close(fixed, unpatched, rtol=0, atol=0)
    assert not weighting(report)


def test_a_user_who_turns_the_trainer_s_count_off_is_not_overruled():
    flags = {"model_accepts_loss_kwargs": False}
    unpatched, _ = one_update(tiny.llama(), None, 1, flags)
    fixed, report = one_update(tiny.llama(), {"report": False}, 1, flags)
    torch.testing.assert_close(fixed, unpatched, rtol=0, atol=0)
    assert [found.status for found in weighting(report)] == ["not_needed"]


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
