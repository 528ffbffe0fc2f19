"""Each way of turning fixkit on for a Trainer, alone and together."""

import copy
import io
import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, samples
from fixkit_lightning import FixKit
from fixkit_lightning.packages import callback_classes
from tests.lightning_plugin import driver
from tests.lightning_plugin.driver import outcome, ragged, statuses

ACCUMULATED = {"batch_size": 2, "accumulate": 3}
OFF = {"loss": False, "report": False}


class OldModule(driver.Steps, pl.LightningModule):
    pass


PACKAGES = {"lightning": (L.Trainer, driver.Module), "pytorch_lightning": (pl.Trainer, OldModule)}


def write_config(config):
    Path("fixkit.yaml").write_text(yaml.safe_dump(config))


def assert_fixed(module):
    assert_same_weights(outcome(module), plain_loop(ragged(**ACCUMULATED)))


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("way", ["callback", "trainer", "module", "entry point", "all"])
def test_every_way_in_gives_the_fixed_run(way, package, capsys):
    kind, module_kind = PACKAGES[package]
    job = ragged(**ACCUMULATED)
    module, reports, config = module_kind(job), [], {"loss": {"chunk_tokens": 8}}
    if way in ("entry point", "all"):
        write_config(config)
    callback = FixKit(**config) if way in ("callback", "all") else None
    trainer = driver.trainer(job, kind, callbacks=callback)
    reports += [callback.report] if callback else []
    reports += [fixkit.apply(trainer, config)] if way in ("trainer", "all") else []
    reports += [fixkit.apply(module, config)] if way == "module" else []
    trainer.fit(module, driver.loader(job))

    assert_fixed(module)
    assert capsys.readouterr().err.count("fixkit report") == 1
    for report in reports:
        assert statuses(report, "loss") == statuses(report, "collate") == {"fixed"}


@pytest.mark.parametrize("package", PACKAGES)
def test_without_a_config_the_entry_point_adds_nothing(package):
    kind, module_kind = PACKAGES[package]
    trainer = driver.trainer(job := ragged(), kind)
    assert not trainer.callbacks
    with pytest.raises(RuntimeError, match="equal size"):
        trainer.fit(module_kind(job), driver.loader(job))


@pytest.mark.parametrize("way", ["callback", "trainer", "module", "inner model", "hook"])
def test_a_config_that_is_given_wins_over_the_file(way):
    write_config(OFF)
    job, given = ragged(**ACCUMULATED), FixKit(**CHUNKED)
    module, plain = driver.Module(job), FixKit()
    trainer = driver.trainer(job, callbacks=[plain, given] if way == "callback" else [plain])
    targets = {"trainer": trainer, "module": module, "inner model": job.model}
    if way in targets:
        fixkit.apply(targets[way], CHUNKED)
    elif way == "hook":
        module.configure_callbacks = lambda: given
    trainer.fit(module, driver.loader(job))
    assert_fixed(module)
    assert statuses((given if way == "hook" else plain).report, "loss") == {"fixed"}


def test_apply_with_no_config_keeps_that_of_the_callback():
    write_config(OFF)
    job = ragged(**ACCUMULATED)
    trainer = driver.trainer(job, callbacks=[FixKit(**CHUNKED)])
    report = fixkit.apply(trainer)
    trainer.fit(module := driver.Module(job), driver.loader(job))
    assert_fixed(module)
    assert statuses(report, "loss") == {"fixed"}


def test_with_no_keywords_the_callback_reads_the_file():
    write_config(OFF)
    callback, job = FixKit(), Job()
    driver.trainer(job, callbacks=[callback]).fit(driver.Module(job), driver.loader(job))
    assert [(f.status, f.setting) for f in callback.report.findings if f.fix == "loss"] == [
        ("not_needed", "loss")
    ]


def test_a_bad_keyword_is_refused_at_once():
    with pytest.raises(fixkit.ConfigError, match="los"):
        FixKit(los=False)


class FromYaml(driver.Module):
    def __init__(self, rate: float = 0.5):
        super().__init__(ragged(**ACCUMULATED, lr=rate))
        self.save_hyperparameters()

    def train_dataloader(self):
        return driver.loader(self.job)


def test_the_yaml_of_lightning_cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    callback = {"class_path": "fixkit_lightning.FixKit", "init_args": CHUNKED}
    settings = {**driver.QUIET, "max_steps": 4, "accumulate_grad_batches": 3}
    settings.update(callbacks=[callback], enable_checkpointing=True)
    Path("fit.yaml").write_text(yaml.safe_dump({"trainer": settings}))
    for file in ("fit.yaml", "config.yaml"):  # The second is the copy that the first run saves.
        options = {"save_config_kwargs": {"overwrite": True}, "seed_everything_default": False}
        cli = LightningCLI(FromYaml, args=["fit", "--config", file], **options)
        assert_fixed(cli.model)
        assert any(
            f.setting == "loss.chunk_tokens" for f in cli.trainer.callbacks[0].report.findings
        )
    assert b"fixkit" not in Path(cli.trainer.checkpoint_callback.best_model_path).read_bytes()


class Remembering(L.LightningModule):
    def __init__(self, model, loader, callbacks):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.model = model

    def configure_callbacks(self):
        return self.hparams.callbacks

    def train_dataloader(self):
        return self.hparams.loader

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def stack(rows):
    """The user's own collator: a pickle of the suite's would name fixkit."""
    return samples.stack(rows)


@pytest.mark.parametrize("weights_only", [False, True])
def test_saved_hyperparameters_hold_nothing_of_fixkit(weights_only):
    loader = DataLoader(samples.rows(ragged=True), 4, collate_fn=stack)
    module = Remembering(samples.llama(), loader, [FixKit(**CHUNKED)])
    trainer = driver.trainer(Job(steps=1))
    trainer.fit(module)
    trainer.save_checkpoint("last.ckpt", weights_only=weights_only)
    assert b"fixkit" not in Path("last.ckpt").read_bytes()
    saved = torch.load("last.ckpt", weights_only=False)["hyper_parameters"]
    assert (saved["loader"].collate_fn, saved["callbacks"]) == (stack, [])
    assert loader.collate_fn is not stack


def test_an_applied_module_is_saved_and_copied_without_fixkit():
    fixkit.apply(module := driver.Module(Job()), CHUNKED)
    del module.job  # It is of a class of fixkit.testing.
    torch.save(module, file := io.BytesIO())
    assert b"fixkit" not in file.getvalue()
    copied = copy.deepcopy(module)
    assert copied.configure_callbacks.args == (copied,)
    assert copied.configure_callbacks() == module.configure_callbacks() == []


def test_a_trainer_pickles_while_it_runs_and_is_unwrapped_afterwards():
    class Pickler(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            copies.append(pickle.loads(pickle.dumps(trainer.strategy)))

    copies, job = [], Job(steps=1)
    trainer = driver.trainer(job, callbacks=[FixKit(**CHUNKED), Pickler()])
    trainer.fit(driver.Module(job), driver.loader(job))
    assert copies[0].process_dataloader("loader") == "loader"
    assert not {"setup", "backward", "training_step"} & vars(trainer.strategy).keys()


def test_applying_in_the_middle_of_a_run_is_not_silent():
    class Late(driver.Module):
        def setup(self, stage):
            self.report = fixkit.apply(self, CHUNKED)
            fixkit.apply(self.trainer)

    module = Late(job := Job())
    with pytest.raises(fixkit.FixkitError, match="Call it before fit"):
        driver.trainer(job).fit(module, driver.loader(job))
    assert "warning" in statuses(module.report, "collate")


def test_either_package_is_enough(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning.pytorch", None)
    assert callback_classes() == (pl.Callback,)
    monkeypatch.setitem(sys.modules, "pytorch_lightning", None)
    with pytest.raises(fixkit.FixkitError, match="Install lightning or pytorch-lightning"):
        callback_classes()
