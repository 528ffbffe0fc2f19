"""The order of the hooks, on the paths that the conformance suite does not take."""

import copy
import pickle

import pytest
import torch

from fixkit.stages import STAGES
from fixkit.testing import Job, samples
from fixkit.testing.checks.hooks import ORDER, recording
from fixkit_lightning import FixKit, private_api
from fixkit_lightning.spawn import Parent, SyncParentModel
from tests.lightning_plugin import driver, test_fabric
from tests.lightning_plugin.test_trainer import BuiltLate, Evaluated


@pytest.fixture(params=["defaults", "init.weights", "all off"])
def config(request):
    sections = {
        "defaults": {},
        "init.weights": {"init": {"weights": samples.llama().state_dict()}},
        "all off": dict.fromkeys(STAGES, False),
    }
    return {"report": False, **sections[request.param]}


@pytest.fixture
def recorder(monkeypatch):
    return recording(monkeypatch)


def half_job(config=None, **more):
    return Job(config, samples.llama().half(), **{"steps": 1, "lr": 0.01, **more})


def test_a_model_that_is_built_in_configure_model(config, recorder):
    driver.train(half_job(config), BuiltLate, precision="16-true")
    assert recorder.first_calls == ORDER


def test_a_resumed_run(config, recorder):
    saved = driver.train(half_job(save_to="saved")).checkpoint
    driver.train(half_job(config, steps=2, resume_from=saved))
    assert recorder.first_calls == ORDER


def test_validation_first(config, recorder):
    module = Evaluated(job := half_job())
    trainer = driver.trainer(job, callbacks=[FixKit(**config)])
    trainer.validate(module, driver.loader(job), verbose=False)
    assert recorder.first_calls == ORDER[:-2]
    trainer.fit(module, driver.loader(job))
    assert recorder.first_calls == ORDER


def test_a_spawned_worker_whose_parent_has_loaded_the_weights(recorder):
    callback = FixKit(report=False, init={"weights": samples.llama(seed=5).state_dict()})
    callback._parent = Parent(callback._request, is_materialized=True)
    job = Job(steps=1, lr=0.0)
    driver.train(job, callbacks=[callback])
    assert recorder.first_calls == ORDER
    torch.testing.assert_close(job.model.state_dict(), samples.llama().state_dict())


def test_the_parent_of_spawned_workers(config, recorder, monkeypatch):
    trainer = driver.trainer(job := half_job(), callbacks=[FixKit(**config)])
    trainer.strategy.connect(module := driver.Module(job))
    monkeypatch.setattr(private_api, "launching_trainer", lambda: trainer)
    pickle.loads(pickle.dumps(SyncParentModel(copy.deepcopy(module))))
    assert recorder.first_calls == ORDER[:4]  # It runs no forward pass.
    assert job.model.dtype == torch.float16


@pytest.mark.parametrize("order", ["together", "apart"])
def test_a_fabric_loop(order, config, recorder):
    test_fabric.loop(test_fabric.make(callbacks=FixKit(**config)), half_job(), order)
    assert recorder.first_calls == ORDER


def test_fabric_with_a_checkpoint_that_the_script_loads(config, recorder):
    test_fabric.make().save("saved.ckpt", {"model": samples.llama()})
    fabric, job = test_fabric.make(callbacks=FixKit(**config)), half_job()
    fabric.load("saved.ckpt", {"model": job.model})
    test_fabric.loop(fabric, job)
    assert recorder.first_calls == ORDER


def test_fabric_with_a_second_model_that_comes_before_its_optimizer(config, recorder):
    fabric, first = test_fabric.make(callbacks=FixKit(**config)), half_job()
    _kept = fabric.setup(first.model, first.make_optimizer(first.model.parameters()))
    recorder.calls.clear()
    fabric.setup_module(samples.llama())
    assert recorder.first_calls == ORDER[:6]


def test_a_fabric_that_is_attached_late(config, recorder, monkeypatch):
    monkeypatch.setattr(private_api, "fabric_under_construction", lambda: (None, []))
    test_fabric.loop(test_fabric.make(callbacks=FixKit(**config)), half_job())
    assert recorder.first_calls == ORDER


def test_fabric_casts_no_teacher(config, recorder):
    fabric, first = test_fabric.make(callbacks=FixKit(**config)), half_job()
    _kept = fabric.setup(first.model, first.make_optimizer(first.model.parameters()))
    recorder.calls.clear()
    fabric.setup_module(samples.llama().eval())
    assert "fixkit_chunk_loss" in recorder.calls
    assert "fixkit_set_precision" not in recorder.calls
