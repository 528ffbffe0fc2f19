"""The checkpoint fix in Lightning."""

import pytest
import torch

from fixkit.testing import Job, differ
from tests.lightning_plugin import driver

QUIET = {"report": False}


class DropsTheHead(driver.Module):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["model.lm_head.weight"]


class MovesTheHead(driver.Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["head"] = {"weight": checkpoint["state_dict"].pop("model.lm_head.weight")}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["model.lm_head.weight"] = checkpoint["head"]["weight"]


class FiltersItsStateDict(driver.Module):
    def state_dict(self, **options):
        return {k: v for k, v in super().state_dict(**options).items() if "lm_head" not in k}


@pytest.mark.parametrize(
    ("kind", "frozen"),
    [(DropsTheHead, False), (DropsTheHead, True), (MovesTheHead, False), (driver.Module, False)],
)
def test_a_trained_tensor_that_a_checkpoint_lacks(kind, frozen):
    def train(config, **options):
        job = Job(config, **options)
        job.model.lm_head.requires_grad_(not frozen)
        return driver.train(job, kind)

    first = train(QUIET, save_to="saved")
    resumed = train(QUIET, steps=8, resume_from=first.checkpoint)
    is_lost = kind is DropsTheHead and not frozen
    assert (
        differ(train(None, steps=8, resume_from=first.checkpoint), train(None, steps=8)) == is_lost
    )
    assert first.topics("checkpoint", "warning") == ({"contents"} if is_lost else set())
    assert resumed.topics("checkpoint", "warning") == (
        {"not in the checkpoint"} if is_lost else set()
    )


def test_a_filtered_state_dict_is_reported_before_the_first_step():
    class Notes(FiltersItsStateDict):
        def on_train_batch_start(self, batch, index):
            (ours,) = (each for each in self.trainer.callbacks if hasattr(each, "report"))
            assert ("checkpoint", "checkpoint", "contents") in driver.warned_of(ours.report)

    outcome = driver.train(Job(QUIET, save_to="saved"), Notes)
    assert "model.lm_head.weight" not in torch.load(outcome.checkpoint)["state_dict"]
