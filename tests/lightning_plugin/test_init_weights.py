"""Scripts that call a Trainer more than once, with one ``init.weights`` for all the calls."""

import pytest
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from fixkit_lightning import FixKit
from tests.lightning_plugin import driver
from tests.lightning_plugin.driver import outcome
from tests.lightning_plugin.test_trainer import Evaluated

SMALL = {"lr": 0.01, "steps": 4}  # One pass over the samples.


@pytest.fixture(autouse=True)
def _base():
    samples.llama().save_pretrained("base")


def unloaded():
    return Job(model=samples.llama(seed=1), **SMALL)


def trainer(*callbacks, **more):
    ours = FixKit(**CHUNKED, init={"weights": "base"})
    return driver.trainer(Job(**SMALL), callbacks=[ours, *callbacks], **more)


def test_validate_fit_test_the_best_and_go_on_from_it():
    module, data = Evaluated(unloaded()), driver.loader(Job())
    first = trainer(best := ModelCheckpoint("saved", monitor="loss"), enable_checkpointing=True)
    first.validate(module, data, verbose=False)
    first.fit(module, data, data)
    first.test(module, data, ckpt_path="best", verbose=False)
    assert_same_weights(outcome(module), plain_loop(Job(**SMALL)))
    assert "warning" not in driver.statuses(first.callbacks[0].report, "init")

    again = Evaluated.load_from_checkpoint(best.best_model_path, job=unloaded())
    trainer().fit(again, data)
    assert_same_weights(outcome(again), plain_loop(Job(lr=0.01, steps=8)))


def test_an_average_of_the_weights_is_as_without_fixkit():
    fixed, unpatched = driver.Module(unloaded()), driver.Module(Job(**SMALL))
    trainer(EMAWeightAveraging(decay=0.5)).fit(fixed, driver.loader(Job()))
    average = EMAWeightAveraging(decay=0.5)
    driver.trainer(unpatched.job, callbacks=[average]).fit(unpatched, driver.loader(Job()))
    assert_same_weights(outcome(fixed), outcome(unpatched))
