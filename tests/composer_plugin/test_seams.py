"""Fails, with the name, when Composer moves something private that the plugin uses."""

import inspect

from composer import Callback, DataSpec, Trainer

from fixkit.testing import CHUNKED, Job, assert_same_run, samples
from fixkit_composer import seams
from tests.composer_plugin import driver
from tests.composer_plugin.driver import loader, trainer_for, wrap


def test_the_training_loop_has_its_methods():
    trainer = trainer_for(wrap(samples.llama()), train_dataloader=loader())
    assert seams.can_follow_steps(trainer), f"Trainer.{seams.LOOP} or {seams.MICROBATCH} changed"
    assert isinstance(seams.train_spec(trainer), DataSpec), "Trainer._train_data_spec has moved"


def test_the_trainer_and_its_arguments_are_on_the_stack():
    found = {}

    class Spy(Callback):
        def init(self, state, logger):
            found.update(seams.running(state, "__init__"))

        def predict_start(self, state, logger):
            found["spec"] = seams.predict_spec(state)

    trainer = trainer_for(wrap(samples.llama()), callbacks=Spy())
    trainer.predict(loader(), subset_num_batches=1)
    assert found["self"] is trainer
    names = {"load_path", "autoresume", "train_dataloader", "max_duration"}
    assert names <= found.keys() & inspect.signature(Trainer).parameters.keys()
    assert isinstance(found["spec"], DataSpec), "Trainer.predict has no variable data_spec"


def test_a_data_spec_shows_which_functions_are_its_defaults():
    own = DataSpec([], get_num_samples_in_batch=len, get_num_tokens_in_batch=len)
    default = DataSpec([])
    assert seams.counts_samples_by_default(default), "_default_get_num_samples_in_batch has moved"
    assert not seams.counts_samples_by_default(own)
    for spec in (own, default):
        seams.extend_token_count(spec, lambda batch: 7)
    assert default.get_num_tokens_in_batch({}) == 7, "_get_num_tokens_in_batch has moved"
    assert own.get_num_tokens_in_batch({}) == 0


def test_without_a_seam_the_report_names_what_is_off(monkeypatch):
    monkeypatch.setattr(seams, "MICROBATCH", "_moved")
    stock, fixed = (driver.train(Job(c, batch_size=2, accumulate=2)) for c in (None, CHUNKED))
    assert_same_run(fixed, stock)
    assert "Composer 0.32.1" in fixed.messages("warning")
    assert "warning" in fixed.statuses("loss") & fixed.statuses("health")
