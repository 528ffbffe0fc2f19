"""Fails, with the name, when Composer moves something private that the plugin uses."""

import inspect
import os
from unittest import mock

import pytest
import torch
from composer import Callback, DataSpec, Trainer
from composer.core import data_spec

from fixkit.testing import CHUNKED, Job, assert_same_run, samples
from fixkit_composer import private_api
from tests.composer_plugin import driver, shims, test_microbatches
from tests.composer_plugin.driver import loader, reported, trainer_for, wrap


def test_the_training_loop_has_its_methods():
    trainer = trainer_for(wrap(samples.llama()), train_dataloader=loader())
    assert private_api.can_hook_steps(trainer), (
        f"Trainer.{private_api.LOOP} or {private_api.MICROBATCH} changed"
    )
    assert isinstance(private_api.train_spec(trainer), DataSpec), (
        "Trainer._train_data_spec has moved"
    )


def test_the_trainer_and_its_arguments_are_on_the_stack():
    found = {}

    class Spy(Callback):
        def init(self, state, logger):
            found.update(private_api.trainer_locals(state, "__init__"))

        def predict_start(self, state, logger):
            found["spec"] = private_api.predict_spec(state)

    trainer = trainer_for(wrap(samples.llama()), callbacks=Spy())
    trainer.predict(loader(), subset_num_batches=1)
    assert found["self"] is trainer
    names = {"load_path", "autoresume", "train_dataloader", "max_duration"}
    assert names <= found.keys() & inspect.signature(Trainer).parameters.keys()
    assert isinstance(found["spec"], DataSpec), "Trainer.predict has no variable data_spec"


def test_a_data_spec_shows_which_functions_are_its_defaults():
    own = DataSpec([], get_num_samples_in_batch=len, get_num_tokens_in_batch=len)
    default = DataSpec([])
    assert private_api.has_default_functions(default), (
        f"One of {private_api.SPEC_DEFAULTS} has moved"
    )
    assert default.split_batch is private_api.default_split()
    assert private_api.counts_samples_by_default(default), (
        "_default_get_num_samples_in_batch has moved"
    )
    assert not private_api.counts_samples_by_default(own)
    for spec in (own, default):
        private_api.extend_token_count(spec, lambda default, batch: 7)
    assert default.get_num_tokens_in_batch({}) == 7, "_get_num_tokens_in_batch has moved"
    assert own.get_num_tokens_in_batch({}) == 0


@pytest.mark.parametrize("name", ["LOOP", "MICROBATCH", "TRAIN_SPEC"])
def test_without_a_private_name_the_report_names_what_is_off(name, monkeypatch):
    monkeypatch.setattr(private_api, name, "_moved")
    unpatched, fixed = (driver.train(Job(c, batch_size=2, accumulate=2)) for c in (None, CHUNKED))
    assert_same_run(fixed, unpatched)
    assert private_api.TESTED in fixed.messages("warning")
    assert {"gradient accumulation", "the training loop"} <= reported(fixed.report, "warning")
    assert "warning" in fixed.statuses("loss") & fixed.statuses("health")


def test_without_the_defaults_of_a_spec_composer_splits_alone(monkeypatch):
    monkeypatch.setattr(private_api, "SPEC_DEFAULTS", ("_moved",))
    fixed = driver.train(Job(CHUNKED, steps=1))
    assert fixed.statuses("collate") == {"warning"}
    assert "DataSpec" in reported(fixed.report, "warning")
    assert private_api.TESTED in fixed.messages("warning")


def test_the_out_of_memory_hooks_are_reachable_or_else_reported(monkeypatch):
    """Shims: ``PosingAsGPU`` and ``cuda_is_the_cpu``, on one rank."""
    settings = {"device": shims.PosingAsGPU(), "precision": "fp32"}
    settings.update(device_train_microbatch_size="auto", parallelism_config=driver.fsdp(1))
    try:
        with shims.cuda_is_the_cpu(), mock.patch.dict(os.environ):
            trainer = trainer_for(wrap(samples.llama()), CHUNKED, **settings)
        assert not private_api.oom_hooks_are_unreachable(trainer.state), (
            f"State.{private_api.OOM_HOOKS} has moved"
        )
        monkeypatch.setattr(private_api, "OOM_HOOKS", "_moved")
        trainer.fit(train_dataloader=loader(), duration="1ba")
    finally:
        torch.distributed.destroy_process_group()
    report = trainer.state.algorithms[0].report
    assert "auto microbatching" in reported(report, "warning")
    assert private_api.TESTED in str(report)


def test_a_composer_that_splits_transposed_lists_itself_needs_no_fix(monkeypatch):
    def split(batch, size):
        def cut(rows):
            return {"number": batch["number"][rows], "turns": [t[rows] for t in batch["turns"]]}

        return [cut(slice(at, at + size)) for at in range(0, len(batch["number"]), size)]

    monkeypatch.setattr(data_spec, "default_split_batch", split)
    monkeypatch.setattr(
        DataSpec, private_api.SPEC_DEFAULTS[0], lambda _, batch: len(batch["number"])
    )
    rows = [{"number": row, "turns": [torch.full((5,), row)] * 2} for row in range(4)]
    _, outcome = test_microbatches.microbatches(rows, None)
    assert outcome.statuses("collate") == {"not_needed"}
