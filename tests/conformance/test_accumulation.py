"""Accumulated microbatches give the update of one large batch."""

import pytest

from tests.conformance import samples
from tests.conformance.job import CHUNKED, Job, assert_same_weights, differ
from tests.conformance.reference import plain_loop

WHOLE = {"report": False}
WINDOWS = {
    "single rows": {"batch_size": 1, "accumulate": 4, "steps": 2},
    "a short last window": {"batch_size": 2, "accumulate": 3, "steps": 4},
    "a short last microbatch": {"batch_size": 3, "accumulate": 2, "steps": 4},
    "clipping": {"batch_size": 2, "accumulate": 2, "steps": 3, "clip": 1.5},
}


def mean_loss(model, batch):
    return model(**batch).loss


def mixed_loss(model, batch):
    return model(**batch).loss + 1e-3 * model.lm_head.weight.square().sum()


class AccumulationChecks:
    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    @pytest.mark.parametrize("name", WINDOWS)
    def test_microbatches_give_the_update_of_one_batch(self, name, config):
        fixed = self.train(Job(config, **WINDOWS[name]))
        assert_same_weights(fixed, plain_loop(Job(**WINDOWS[name])))
        assert not fixed.messages("warning")


class OwnStepAccumulationChecks:
    @pytest.mark.parametrize("name", WINDOWS)
    def test_a_mean_of_means_is_wrong(self, name):
        def job(config=None):
            return Job(config, loss=mean_loss, **WINDOWS[name])

        right, fixed = plain_loop(job()), self.train(job(WHOLE))
        assert differ(self.train(job()), right)
        assert_same_weights(fixed, right)
        assert fixed.statuses("loss") == {"fixed"}

    def test_the_weighting_has_a_switch(self):
        config = {"loss": {"weigh_by_tokens": False}, "report": False}
        runs = (Job(c, loss=mean_loss, **WINDOWS["single rows"]) for c in (None, config))
        assert_same_weights(*map(self.train, runs))

    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    @pytest.mark.parametrize("empty", [0, 3])
    def test_a_microbatch_with_no_target_adds_nothing(self, empty, config):
        def job(config=None):
            rows = samples.rows()
            rows[empty]["labels"] = [-100] * samples.LENGTH
            return Job(config, rows=rows, loss=mean_loss, **WINDOWS["single rows"])

        assert_same_weights(self.train(job(config)), plain_loop(job()))

    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    def test_a_mixed_loss_is_left_alone_with_a_warning(self, config):
        stock, fixed = (
            self.train(Job(c, loss=mixed_loss, **WINDOWS["a short last window"], lr=0.1))
            for c in (None, config)
        )
        assert_same_weights(fixed, stock)
        assert "not a plain mean cross-entropy" in fixed.messages("warning")
