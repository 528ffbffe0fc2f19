"""The conformance suite's checks for two ranks, under DDP."""

import functools

import pytest
import torch
import transformers

from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, ranks, samples
from tests.hf import driver
from tests.processes import run, two_ranks


@pytest.mark.slow
def test_the_trainer_on_two_ranks():
    assert run(*two_ranks(), "-m", __name__).stdout.count("every check passed") == 2


def ranks_that_the_user_keeps_apart_are_left_alone():
    unpatched, fixed = (
        driver.train(Job(config, steps=1), average_tokens_across_devices=False)
        for config in (None, CHUNKED)
    )
    assert_same_weights(fixed, unpatched)
    assert not fixed.messages("warning")


def the_trainer_s_factor_for_the_ranks_is_corrected_too():
    class IgnoresTheCount(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, labels, **unused):
            return super().forward(input_ids, attention_mask, labels=labels)

    model, settings = samples.llama(), {"batch_size": 1, "accumulate": 2, "steps": 2}
    model.__class__, model.loss_type = IgnoresTheCount, "ForCausalLM"
    fixed = driver.train(Job(CHUNKED, model, **settings), average_tokens_across_devices=True)
    assert_same_weights(fixed, plain_loop(Job(**settings), ranks=2))


if __name__ == "__main__":
    from tests.hf import unchanged_script  # noqa: F401  For its shim of "cpu:0".

    by_default = transformers.TrainingArguments.average_tokens_across_devices
    for averaged in sorted({by_default, True}):
        settings = {
            "average_tokens_across_devices": averaged,
            "ddp_find_unused_parameters": averaged,
        }
        for check in ranks.CHECKS:
            check(functools.partial(driver.train, **settings), "ddp")
    if by_default:
        ranks_that_the_user_keeps_apart_are_left_alone()
    the_trainer_s_factor_for_the_ranks_is_corrected_too()
    print("every check passed")
    torch.distributed.destroy_process_group()
