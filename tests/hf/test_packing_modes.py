"""The effect of ``collate.pack``, and what each mode makes of it, in the Trainer."""

import itertools

import pytest
import torch

from fixkit.testing import Job, assert_same_weights, differ, samples
from tests.hf import driver


def train(mode=None, dropout=0.0, hook=None):
    model = samples.llama(attention_dropout=dropout)
    if hook:
        model.model.norm.register_forward_hook(hook)
    config = mode and {"mode": mode, "collate": {"pack": True}, "report": False}
    rows = samples.rows(ragged=True)
    return driver.train(Job(config, model, rows=rows, collate_fn=samples.pad, steps=2))


def packing(outcome):
    return [(f.status, f.effect) for f in outcome.report.findings if f.setting == "collate.pack"]


def assert_not_packed(outcome, unpatched):
    torch.testing.assert_close(outcome.weights, unpatched.weights, rtol=0, atol=0)
    assert packing(outcome) == [("warning", "none")]


@pytest.mark.parametrize("mode", ["fix", "exact"])
def test_without_dropout_the_result_is_the_same(mode):
    assert_same_weights(packed := train(mode), train())
    assert packing(packed) == [("fixed", "same_result")]


def test_dropout_draws_other_numbers_so_exact_does_not_pack():
    unpatched, packed = train(dropout=0.3), train("fix", 0.3)
    assert differ(packed, unpatched)
    assert packing(packed) == [("fixed", "changed_result")]
    assert_not_packed(train("exact", 0.3), unpatched)


def test_observe_does_not_run_the_model(capsys):
    def hook(*_):
        print("forward")  # No probe could undo this.

    unpatched, observed = train(hook=hook), train("observe", hook=hook)
    assert capsys.readouterr().out.count("forward") == 4
    assert_not_packed(observed, unpatched)


def test_exact_trains_a_model_that_leaks_as_it_is():
    def leak(module, args, output):
        return output + output.roll(1, 1)

    assert_not_packed(train("exact", hook=leak), train(hook=leak))


def test_a_hook_counts_only_the_training_steps():
    calls = []
    assert packing(train("fix", hook=lambda *_: calls.append(1))) == [("fixed", "same_result")]
    assert len(calls) == 2


def test_a_model_with_a_hook_that_cannot_be_undone_is_not_packed():
    counter = itertools.count()

    def count(*_):
        next(counter)

    assert_not_packed(train("fix", hook=count), train())
    assert next(counter) == 2
