"""Accumulated microbatches give the update of one large batch."""

from typing import Any

import pytest
import torch

from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import CHUNKED, Job, assert_same_weights, differ
from fixkit.testing.reference import plain_loop
from fixkit.testing.samples import Batch, mean_loss

WHOLE = {"report": False}
SCHEDULES: dict[str, dict[str, Any]] = {
    "single samples": {"batch_size": 1, "accumulate": 4, "steps": 2},
    "a short last update": {"batch_size": 2, "accumulate": 3, "steps": 4},
    "a short last microbatch": {"batch_size": 3, "accumulate": 2, "steps": 4},
    "clipping": {"batch_size": 2, "accumulate": 2, "steps": 3, "clip": 1.5},
}


def mixed_loss(model: Any, batch: Batch) -> Any:
    return model(**batch).loss + 1e-3 * model.lm_head.weight.square().sum()


def loop_over_samples(model: Any, batch: Batch) -> Any:
    pairs = zip(model(batch["input_ids"]).logits, batch["labels"], strict=True)
    losses = [torch.nn.functional.cross_entropy(z[:-1], y[1:]) for z, y in pairs]
    return sum(losses) / len(losses)


class AccumulationChecks(Checks):
    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    @pytest.mark.parametrize("name", SCHEDULES)
    def test_microbatches_give_the_update_of_one_batch(self, name: str, config: Any) -> None:
        fixed = self.train(Job(config, **SCHEDULES[name]))
        assert_same_weights(fixed, plain_loop(Job(**SCHEDULES[name])))
        assert not fixed.messages("warning")


class OwnStepAccumulationChecks(Checks):
    @pytest.mark.parametrize("name", SCHEDULES)
    def test_a_mean_of_means_is_wrong(self, name: str) -> None:
        def job(config: Any = None) -> Job:
            return Job(config, loss=mean_loss, **SCHEDULES[name])

        right, fixed = plain_loop(job()), self.train(job(WHOLE))
        assert differ(self.train(job()), right)
        assert_same_weights(fixed, right)
        assert fixed.topics("loss", "fixed") == {"accumulation fixed"}
        assert not fixed.topics("loss", "warning")

    def test_the_weighting_has_a_switch(self) -> None:
        config = {"loss": {"weigh_by_tokens": False}, "report": False}
        runs = (Job(c, loss=mean_loss, **SCHEDULES["single samples"]) for c in (None, config))
        assert_same_weights(*map(self.train, runs))

    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    @pytest.mark.parametrize("empty", [0, 3])
    def test_a_microbatch_with_no_label_token_adds_nothing(self, empty: int, config: Any) -> None:
        def job(config: Any = None) -> Job:
            rows = samples.rows()
            rows[empty]["labels"] = [-100] * samples.LENGTH
            return Job(config, rows=rows, loss=mean_loss, **SCHEDULES["single samples"])

        assert_same_weights(self.train(job(config)), plain_loop(job()))

    @pytest.mark.parametrize("config", [WHOLE, CHUNKED], ids=["whole", "chunked"])
    def test_a_mixed_loss_is_left_alone(self, config: Any) -> None:
        unpatched, fixed = (
            self.train(Job(c, loss=mixed_loss, **SCHEDULES["a short last update"], lr=0.1))
            for c in (None, config)
        )
        assert_same_weights(fixed, unpatched)
        assert not fixed.topics("loss", "warning")

    def test_a_loop_over_samples_is_left_alone_with_a_warning(self) -> None:
        unpatched, fixed = (
            self.train(Job(c, loss=loop_over_samples, **SCHEDULES["single samples"], lr=0.1))
            for c in (None, CHUNKED)
        )
        assert_same_weights(fixed, unpatched)
        assert fixed.topics("loss", "warning") == {"accumulation warning"}

    @pytest.mark.parametrize("mode", ["exact", "observe"])
    def test_the_other_modes_only_warn_of_a_mean_of_means(self, mode: str) -> None:
        unpatched, left = (
            self.train(Job(c, loss=mean_loss, **SCHEDULES["single samples"]))
            for c in (None, {**WHOLE, "mode": mode})
        )
        torch.testing.assert_close(left.weights, unpatched.weights, rtol=0, atol=0)
        assert "accumulation warning" in left.topics("loss", "warning")
