"""FixKit itself: its config, its report, and what it leaves in a checkpoint."""

import copy
import gc
import json
import pickle
from pathlib import Path

import pytest
import torch
from composer import Callback, Trainer

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from fixkit_composer import FixKit
from tests.composer_plugin.driver import loader, numbers_fixed, outcome_of, trainer_for, wrap


def fitted(*algorithms, model=None, **arguments):
    trainer = trainer_for(wrap(model or samples.llama()), algorithms=algorithms, **arguments)
    trainer.fit(train_dataloader=loader(), duration="2ba")
    return trainer


def test_with_no_keywords_it_uses_the_config_that_is_found():
    Path("fixkit.yaml").write_text("loss: {chunk_tokens: 16}\nreport: {path: out.json}")
    found, given = FixKit(), FixKit(**CHUNKED)
    fitted(found)
    fitted(given)
    assert 16 in numbers_fixed(found.report, "loss.chunk_tokens")
    assert 8 in numbers_fixed(given.report, "loss.chunk_tokens")
    assert json.loads(Path("out.json").read_text()) == found.report.to_dict()


def test_the_config_given_last_wins_and_a_found_one_never_does():
    Path("fixkit.yaml").write_text("loss: {chunk_tokens: 16}")

    def size(tokens):
        return FixKit(loss={"chunk_tokens": tokens})

    for applied, algorithms, wanted in (
        (None, [size(5), size(6), FixKit()], 6),
        (None, [FixKit(), size(5)], 5),
        (7, [FixKit()], 7),
        (7, [size(16)], 16),
    ):
        model = samples.llama()
        if applied:
            fixkit.apply(model, {"loss": {"chunk_tokens": applied}})
        trainer = trainer_for(wrap(model), algorithms=algorithms)
        session = fixkit.Session.of(trainer.state.model)
        assert (session.config.loss.chunk_tokens, session.config_given) == (wanted, True)

    trainer.state.algorithms.append(late := size(9))
    trainer.fit(train_dataloader=loader(), duration="1ba")
    assert 9 in numbers_fixed(late.report, "loss.chunk_tokens")


def test_a_misspelt_key_fails_at_once():
    with pytest.raises(fixkit.ConfigError, match="chunk_tokens"):
        FixKit(loss={"chunk_token": 8})


def test_the_report_is_live_and_prints_once(capsys):
    algorithm = FixKit(loss={"chunk_tokens": 8})
    report = algorithm.report
    trainer = fitted(algorithm)
    trainer.eval(loader())
    assert 8 in numbers_fixed(report, "loss.chunk_tokens")
    assert capsys.readouterr().err.count("fixkit report") == 1


def test_it_shares_the_config_and_report_of_a_model_that_was_loaded_on_meta():
    samples.llama().save_pretrained("weights")
    with torch.device("meta"):
        model = samples.llama()
    with pytest.raises(NotImplementedError, match="meta tensor"):
        fitted(FixKit(), model=model)
    report = fixkit.apply(model, {**CHUNKED, "init": {"weights": "weights"}})
    outcome = outcome_of(fitted(FixKit(), model=model))
    assert outcome.report is report
    assert outcome.statuses("init") == outcome.statuses("loss") == {"fixed"}
    assert_same_weights(outcome, plain_loop(Job(steps=2)))


def test_a_second_trainer_gets_a_report_of_its_own():
    algorithm, model = FixKit(report=False), samples.llama().half()
    adam = torch.optim.AdamW(model.parameters())
    first = fitted(algorithm, model=model, optimizers=adam, max_duration="1ba")
    assert "fixed" in outcome_of(first).statuses("precision")
    assert outcome_of(fitted(algorithm)).statuses("precision") == {"not_needed"}


def test_it_can_be_added_to_a_trainer_that_is_built():
    trainer = trainer_for(wrap(samples.llama()), device_train_microbatch_size=1)
    trainer.state.algorithms.append(FixKit(**CHUNKED))
    trainer.fit(train_dataloader=loader(samples.rows(ragged=True)), duration="2ba")
    right = plain_loop(Job(rows=samples.rows(ragged=True), steps=2))
    assert_same_weights(outcome_of(trainer), right)


def test_a_checkpoint_gets_its_name_and_nothing_of_its_config():
    weights = samples.llama(seed=3).state_dict()
    algorithm = FixKit(init={"weights": weights}, report=False)
    trainer = fitted(algorithm, save_folder="saved", save_interval="2ba")
    saved = torch.load(trainer.saved_checkpoints[-1], weights_only=False)["state"]
    assert saved["algorithms"] == [("FixKit", {"repr": "FixKit()"})]
    assert_same_weights(outcome_of(trainer), plain_loop(Job(model=samples.llama(3), steps=2)))


def test_autoresume_starts_from_init_weights_and_then_keeps_its_own():
    samples.llama(seed=5).save_pretrained("base")
    for steps in (2, 4):
        trainer = trainer_for(
            wrap(samples.llama()),
            {**CHUNKED, "init": {"weights": "base"}},
            train_dataloader=loader(),
            max_duration=f"{steps}ba",
            save_folder="saved",
            save_interval="2ba",
            autoresume=True,
        )
        assert trainer.state.timestamp.batch.value == steps - 2
        trainer.fit()
    assert_same_weights(outcome_of(trainer), plain_loop(Job(model=samples.llama(seed=5))))


def test_it_pickles_and_copies_after_a_run():
    algorithm = FixKit(**CHUNKED)
    fitted(algorithm)
    for clone in (pickle.loads(pickle.dumps(algorithm)), copy.deepcopy(algorithm)):
        assert str(clone.report) == str(algorithm.report)


def test_a_pickle_made_by_the_first_release_still_trains():
    """The file is ``pickle.dumps(FixKit(loss={"chunk_tokens": 8}, report=False))`` at 3c6e10e."""
    algorithm = pickle.loads(Path(__file__).with_name("fixkit-0.1.0.pickle").read_bytes())
    assert_same_weights(outcome_of(fitted(algorithm)), plain_loop(Job(steps=2)))
    assert 8 in numbers_fixed(algorithm.report, "loss.chunk_tokens")


def test_a_trainer_that_only_evaluates_keeps_its_fp16_weights():
    model, algorithm = wrap(samples.llama().half()), FixKit(**CHUNKED, precision={"upcast": True})
    trainer = Trainer(model=model, algorithms=algorithm, device="cpu", progress_bar=False)
    trainer.eval(loader())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    trainer.fit(train_dataloader=loader(), duration="1ba")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_dropped_trainer_still_closes_its_callbacks_at_once():
    closed = []

    class Closing(Callback):
        def close(self, state, logger):
            closed.append(self)

    gc.disable()
    try:
        fitted(FixKit(**CHUNKED), callbacks=Closing())
        assert len(closed) == 1
    finally:
        gc.enable()
