"""Checks for two ranks. Each takes a driver's ``train``, and runs on both ranks of a launch."""

from typing import Any

from fixkit.testing import samples
from fixkit.testing.checks.packing import packed_ranks_give_the_update_of_one_batch
from fixkit.testing.job import CHUNKED, Job, Train, assert_same_weights, differ
from fixkit.testing.reference import plain_loop
from fixkit.testing.samples import ADAM, mean_loss


def unequal_ranks_give_the_update_of_one_batch(train: Train, sharding: str) -> None:
    for accumulate in (1, 3):  # With three, the last update is short.
        settings: dict[str, Any] = {
            "batch_size": 2,
            "accumulate": accumulate,
            "steps": 3,
            "sharding": sharding,
        }
        right = plain_loop(Job(**settings), ranks=2)
        assert differ(train(Job(None, loss=mean_loss, **settings)), right)
        assert_same_weights(train(Job(CHUNKED, loss=mean_loss, **settings)), right)
        usual = train(Job({"report": False}, **settings))
        assert_same_weights(usual, right)
        assert not usual.messages("warning")


def checkpoints_resume_with_and_without_fixkit(train: Train, sharding: str) -> None:
    def job(config: Any = None, seed: int = 0, **more: Any) -> Job:
        rows = samples.rows(targets=[9])
        settings: dict[str, Any] = {"batch_size": 4, "sharding": sharding, **ADAM}
        return Job(config, samples.llama(seed), rows=rows, **settings, **more)

    right = plain_loop(job(steps=4), ranks=2)
    for name, saver, resumer in (("from", CHUNKED, None), ("to", None, CHUNKED)):
        first = train(job(saver, steps=2, save_to=f"{name}-{sharding}"))
        resumed = train(job(resumer, seed=9, steps=4, resume_from=first.checkpoint))
        assert_same_weights(resumed, right)
        assert not (first if saver else resumed).topics("checkpoint", "warning")


CHECKS = (
    unequal_ranks_give_the_update_of_one_batch,
    checkpoints_resume_with_and_without_fixkit,
    packed_ranks_give_the_update_of_one_batch,
)
