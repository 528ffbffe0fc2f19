"""Which config counts when fixkit is turned on in several ways."""

import itertools
import pickle
from pathlib import Path

import pytest

import fixkit
from fixkit.testing import Job
from fixkit.testing.checks.hooks import ORDER, Recorder
from fixkit_lightning import FixKit
from tests.lightning_plugin import driver, test_fabric


def config(chunk_tokens):
    return {"loss": {"chunk_tokens": chunk_tokens}, "report": False}


def fit(trainer, module):
    """Return the setting with which the module was trained."""
    trainer.fit(module, driver.loader(module.job))
    return fixkit.Session.of(module).config.loss.chunk_tokens


def trainer_with(*callbacks):
    return driver.trainer(Job(steps=1), callbacks=list(callbacks))


RANKING = ["trainer", "callback", "module", "inner model"]


@pytest.mark.parametrize("ways", list(itertools.permutations(RANKING, 2)), ids=str)
def test_of_two_ways_the_higher_wins_in_either_order(ways):
    module, trainer = driver.Module(Job()), trainer_with()
    targets = {"trainer": trainer, "module": module, "inner model": module.model}
    sizes = dict(zip(ways, (8, 16), strict=True))
    for way, chunk_tokens in sizes.items():
        if way == "callback":
            trainer.callbacks.append(FixKit(**config(chunk_tokens)))
        else:
            fixkit.apply(targets[way], config(chunk_tokens))
    assert fit(trainer, module) == sizes[min(ways, key=RANKING.index)]


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_callbacks_the_last_in_the_list_wins(order):
    callbacks = [FixKit(**config(8)), FixKit(**config(16))][::order]
    assert fit(trainer_with(*callbacks, FixKit()), driver.Module(Job())) == [8, 16][::order][-1]


def test_a_config_counts_as_given_even_if_it_equals_the_file():
    Path("fixkit.yaml").write_text("loss: {chunk_tokens: 16}\nreport: false")
    trainer = trainer_with(FixKit(**config(8)))
    fixkit.apply(trainer, config(16))
    assert fit(trainer, driver.Module(Job())) == 16


def test_applying_again_with_no_config_gives_none():
    module = driver.Module(Job())
    fixkit.apply(module.model, config(8))
    trainer = trainer_with(FixKit(**config(16)))
    fixkit.apply(module)
    assert fit(trainer, module) == 16


def test_trainers_that_were_built_ahead_each_use_their_own():
    module = driver.Module(Job())
    second, first = (trainer_with(FixKit(**config(size))) for size in (16, 8))
    assert [fit(first, module), fit(second, module), fit(trainer_with(FixKit()), module)] == [
        8,
        16,
        16,
    ]


@pytest.mark.parametrize(("target", "expected"), [("fabric", 16), ("model", 8)])
def test_under_fabric_the_ranking_is_the_same(target, expected):
    job, fabric = Job(steps=1), test_fabric.make(callbacks=FixKit(**config(8)))
    fixkit.apply(fabric if target == "fabric" else job.model, config(16))
    test_fabric.loop(fabric, job)
    assert fixkit.Session.of(job.model).config.loss.chunk_tokens == expected


def test_a_callback_with_the_released_fields_keeps_its_config():
    """fixkit 0.1.0 pickled a request with these two fields."""
    callback = FixKit(**config(8))
    callback._request.__dict__ = {"session": callback._request.session, "explicit": True}
    assert fit(trainer_with(pickle.loads(pickle.dumps(callback))), driver.Module(Job())) == 8


def test_a_plugin_that_the_model_was_handed_goes_to_the_chosen_session():
    module, recorder = driver.Module(Job()), Recorder()
    fixkit.Session(plugins=[recorder]).adopt(module)
    assert fit(trainer_with(FixKit(**config(8))), module) == 8
    assert recorder.first_calls == ORDER
