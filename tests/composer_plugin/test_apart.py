"""Samples that will not stack, run apart in Composer. The two ranks are in ``two_ranks.py``."""

import pytest
import torch
from composer import Callback, DataSpec
from torchmetrics import MeanMetric

from fixkit.testing import samples
from tests import apart
from tests.apart import job, rows
from tests.composer_plugin import driver


class TestChecks(apart.Checks):
    train = staticmethod(driver.train)


class Scores(driver.OwnStep):
    def loss(self, outputs, batch):
        return {"first": outputs / 4, "total": outputs}

    def get_metrics(self, is_train=False):
        return {"score": MeanMetric()}

    def eval_forward(self, batch, outputs=None):
        return batch["score"]

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs)


def test_the_clock_the_logs_and_the_metrics_cover_every_part():
    class Reads(Callback):
        def batch_start(self, state, logger):
            assert state.batch["source"].dim() == 2

        def after_backward(self, state, logger):
            passes.append(state.batch["source"].shape)

    data, passes, work = rows(4, 19, 4, 7), [], job(rows(4, 19, 4, 7), steps=1)
    renamed = [{"x": one["source"], "y": one["target"], "score": one["score"]} for one in data]

    def spec():
        return DataSpec(
            driver.loader(renamed, num_workers=1),
            batch_transforms=lambda b: {"source": b["x"], "y": b["y"], "score": b["score"]},
            microbatch_transforms=lambda b: {**b, "target": b["y"]},
            get_num_tokens_in_batch=lambda batch: batch["source"].numel(),
        )

    trainer = driver.trainer_for(
        Scores(work.model, work.loss),
        work.config,
        train_dataloader=spec(),
        eval_dataloader=spec(),
        max_duration="1ba",
        optimizers=work.make_optimizer(work.model.parameters()),
        callbacks=[Reads()],
    )
    trainer.fit()
    state, right = trainer.state, apart.one_at_a_time(job(data, steps=1))
    torch.testing.assert_close(driver.weights_of(trainer), right.weights)
    assert (state.timestamp.sample.value, state.timestamp.token.value, len(passes)) == (4, 34, 1)
    assert state.total_loss_dict["loss/train/total"] == pytest.approx(right.losses[0])
    assert state.total_loss_dict["loss/train/first"] == pytest.approx(right.losses[0] / 4)
    score = pytest.approx(sum(one["score"] for one in data) / 4)
    assert float(state.train_metrics["score"].compute()) == score
    assert float(state.eval_metrics["eval"]["score"].compute()) == score


def test_microbatches_of_one_sample_and_composers_own_token_weights():
    work = job(rows(4, 19, 4, 7), batch_size=1, accumulate=4)
    apart.assert_right(driver.train, work)
    work = job(rows(4, 19, 4, 7), config={"loss": False}, batch_size=2, accumulate=2)
    spec = DataSpec(
        driver.loader(work.rows, samples.stack),
        get_num_tokens_in_batch=lambda batch: batch["source"].numel(),
    )
    apart.assert_right(
        driver.train, work, train_dataloader=spec, accumulate_train_batch_on_tokens=True
    )


def test_a_callback_that_changes_the_batch_stops():
    class Cuts(Callback):
        def after_dataloader(self, state, logger):
            state.batch = {name: value[..., :3] for name, value in state.batch.items()}

    apart.assert_stops(driver.train, job(rows(4, 9)), callbacks=[Cuts()])
