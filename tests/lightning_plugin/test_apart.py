"""Samples that will not stack, run apart in Lightning. The two ranks are in ``ranks.py``."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from fixkit import FixkitError
from fixkit.testing import samples
from fixkit_lightning import FixKit
from tests import apart
from tests.apart import job, rows
from tests.lightning_plugin import driver


class TestChecks(apart.Checks):
    train = staticmethod(driver.train)


class Logs(driver.Module):
    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("loss", loss)
        self.log("tokens", float(batch["source"].numel()), reduce_fx="sum")
        self.log_dict({"score": batch["score"].mean()}, on_epoch=True)
        return {"loss": loss, "source": batch["source"]}

    def validation_step(self, batch):
        self.log("validation", loss := self.loss(batch))
        return loss

    def predict_step(self, batch):
        return self.loss(batch)


def test_logs_are_of_the_whole_batch_and_callbacks_see_an_ordinary_one():
    class Reads(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            assert torch.equal(outputs["source"], batch["source"])
            logged.append(dict(trainer.callback_metrics))

    data, logged = rows(4, 19, 7), []
    _, right = apart.assert_right(driver.train, job(data), kind=Logs, callbacks=[Reads()])
    assert [float(each["loss"]) for each in logged] == pytest.approx(right.losses)
    assert logged[0]["tokens"] == 30
    assert float(logged[0]["score"]) == pytest.approx(sum(one["score"] for one in data) / 3)


def test_the_transfer_hooks_get_every_part_from_workers():
    class Renames(driver.Module):
        def on_before_batch_transfer(self, batch, index):
            return batch["source"], batch["target"]

        def on_after_batch_transfer(self, batch, index):
            return {"source": batch[0], "target": batch[1]}

    work = job(rows(4, 19, 7))
    apart.assert_right(driver.train, work, kind=Renames, data=driver.loader(work, num_workers=1))


def test_one_loader_in_a_container_runs_and_several_stop():
    class Picks(driver.Module):
        def loss(self, batch):
            return super().loss(batch["text"])

    work = job(rows(4, 19, 7))
    apart.assert_right(driver.train, work, kind=Picks, data={"text": driver.loader(work)})
    data = {"text": driver.loader(work), "other": driver.loader(job(rows(4, 4, 4)))}
    apart.assert_stops(driver.train, work, kind=Picks, data=data)


class Manual(driver.Module):
    automatic_optimization = False


class Masks(driver.Module):
    def on_train_batch_start(self, batch, index):
        batch["target"][:, 0] = -100


@pytest.mark.parametrize("kind", [Manual, Masks])
def test_a_module_that_cannot_be_weighed_stops(kind):
    apart.assert_stops(driver.train, job(rows(4, 9)), kind=kind, max_epochs=1)


def validate(work, kind=Logs):
    callbacks = [] if work.config is None else [FixKit(**work.config)]
    return driver.trainer(work, callbacks=callbacks).validate(
        kind(work), driver.loader(work), verbose=False
    )


@pytest.mark.parametrize("loss", [apart.token_mean, apart.mean_of_samples])
def test_validation_gives_the_loss_of_the_batch(loss):
    data = rows(4, 19, 7)
    right = apart.one_at_a_time(job(data, loss)).losses[0]
    assert validate(job(data, loss))[0]["validation"] == pytest.approx(right)


def test_evaluation_stops_where_parts_would_give_another_result():
    class Collects(Logs):
        def on_validation_batch_end(self, outputs, batch, index):
            pass

    work = job(rows(4, 9))
    with pytest.raises(FixkitError, match=r"collate\.fill"):
        validate(job(rows(4, 9), apart.contrastive))
    with pytest.raises(FixkitError, match=r"collate\.fill"):
        validate(work, Collects)
    fitter = driver.trainer(work, callbacks=[FixKit(**work.config)])
    with pytest.raises(FixkitError, match=r"collate\.fill"):
        fitter.predict(Logs(work), DataLoader(work.rows, 2, collate_fn=samples.stack))
