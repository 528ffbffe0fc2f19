"""The config that was given last wins, and a found one counts only if none was given."""

import itertools
import pickle
from pathlib import Path

import pytest

import fixkit
from fixkit.testing import Job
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


@pytest.mark.parametrize(
    "ways", itertools.permutations(["callback", "trainer", "module", "inner model"], 2), ids=str
)
def test_of_two_ways_the_later_wins(ways):
    module, trainer = driver.Module(Job()), trainer_with()
    targets = {"trainer": trainer, "module": module, "inner model": module.model}
    for way, chunk_tokens in zip(ways, (8, 16), strict=True):
        if way == "callback":
            trainer.callbacks.append(FixKit(**config(chunk_tokens)))
        else:
            fixkit.apply(targets[way], config(chunk_tokens))
    # A module that has a session does not look for one in its parts.
    assert fit(trainer, module) == (8 if ways == ("module", "inner model") else 16)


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


@pytest.mark.parametrize("last", ["fabric", "model"])
def test_under_fabric_the_later_wins(last):
    job, fabric = Job(steps=1), test_fabric.make(callbacks=FixKit(**config(8)))
    fixkit.apply(fabric if last == "fabric" else job.model, config(16))
    test_fabric.loop(fabric, job)
    assert fixkit.Session.of(job.model).config.loss.chunk_tokens == 16


def test_a_callback_whose_pickle_has_no_time_keeps_its_config():
    """fixkit 0.1.0 pickled a request with these two fields."""
    callback = FixKit(**config(8))
    callback._request.__dict__ = {"session": callback._request.session, "explicit": True}
    assert fit(trainer_with(pickle.loads(pickle.dumps(callback))), driver.Module(Job())) == 8
