"""Checks for two ranks. Each takes a driver's ``train``, and runs on both ranks of a launch."""

from tests.conformance import samples
from tests.conformance.job import CHUNKED, Job, assert_same_weights, differ
from tests.conformance.reference import plain_loop
from tests.conformance.test_accumulation import mean_loss
from tests.conformance.test_healthy import ADAM
from tests.conformance.test_packing import packed_ranks_give_the_update_of_one_batch


def unequal_ranks_give_the_update_of_one_batch(train, sharding):
    for accumulate in (1, 3):  # With three, the last window is short.
        settings = {"batch_size": 2, "accumulate": accumulate, "steps": 3, "sharding": sharding}
        right = plain_loop(Job(**settings), ranks=2)
        assert differ(train(Job(None, loss=mean_loss, **settings)), right)
        assert_same_weights(train(Job(CHUNKED, loss=mean_loss, **settings)), right)
        usual = train(Job({"report": False}, **settings))
        assert_same_weights(usual, right)
        assert not usual.messages("warning")


def checkpoints_resume_with_and_without_fixkit(train, sharding):
    def job(config=None, seed=0, **more):
        rows = samples.rows(targets=[9])
        settings = {"batch_size": 4, "sharding": sharding, **ADAM}
        return Job(config, samples.llama(seed), rows=rows, **settings, **more)

    right = plain_loop(job(steps=4), ranks=2)
    for name, saver, resumer in (("from", CHUNKED, None), ("to", None, CHUNKED)):
        first = train(job(saver, steps=2, save_to=f"{name}-{sharding}"))
        resumed = train(job(resumer, seed=9, steps=4, resume_from=first.checkpoint))
        assert_same_weights(resumed, right)


CHECKS = (
    unequal_ranks_give_the_update_of_one_batch,
    checkpoints_resume_with_and_without_fixkit,
    packed_ranks_give_the_update_of_one_batch,
)
