"""Packing, turned on by one config key, and what else the data needs on its way to the model."""

from typing import Any

import pytest
import torch
import transformers

from fixkit import FixkitError
from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import CHUNKED, Job, Outcome, Train, assert_same_run, assert_same_weights
from fixkit.testing.reference import plain_loop
from fixkit.testing.samples import Batch, Loss, mean_loss

PACKED = {**CHUNKED, "collate": {"pack": True}}


def ragged(config: Any = None, **more: Any) -> Job:
    settings: dict[str, Any] = {
        "rows": samples.rows(ragged=True),
        "collate_fn": samples.pad,
        "steps": 3,
    }
    return Job(config, **{**settings, **more})


def gpt2() -> Any:
    """Its positions are absolute, so it is wrong unless those of each sample start again."""
    torch.manual_seed(0)
    sizes: Any = {"vocab_size": samples.VOCAB, "n_embd": 16, "n_layer": 1, "n_head": 2}
    ids: Any = {"bos_token_id": None, "eos_token_id": samples.EOS, "pad_token_id": samples.PAD}
    dropout: Any = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **ids, **dropout))


def three_keys(model: Any, batch: Batch) -> torch.Tensor:
    return mean_loss(model, {key: batch[key] for key in ("input_ids", "attention_mask", "labels")})


def no_mask(model: Any, batch: Batch) -> torch.Tensor:
    return mean_loss(model, {key: batch[key] for key in ("input_ids", "labels")})


def mean_of_each_sample(model: Any, batch: Batch) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels, reduction="none")
    return (losses.sum(1) / (labels != -100).sum(1)).mean()


def packed_ranks_give_the_update_of_one_batch(train: Train, sharding: str) -> None:
    """For two ranks, whose batches pack into different numbers of rows."""
    settings: dict[str, Any] = {"batch_size": 4, "accumulate": 2, "steps": 2, "sharding": sharding}
    fixed = train(ragged(PACKED, **settings))
    assert_same_weights(fixed, plain_loop(ragged(**settings), ranks=2))
    assert "packing" in fixed.topics("collate", "fixed")


def _packing_effects(outcome: Outcome) -> list[str]:
    return [found.effect for found in outcome.report.findings if found.topic == "packing"]


class PackingChecks(Checks):
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_packing_gives_the_update_of_padded_samples(self, accumulate: int) -> None:
        fixed = self.train(ragged(PACKED, accumulate=accumulate))
        assert_same_weights(fixed, plain_loop(ragged(accumulate=accumulate)))
        assert "packing" in fixed.topics("collate", "fixed")
        assert not fixed.messages("warning")
        assert _packing_effects(fixed) == ["same_result"]


class OwnStepPackingChecks(Checks):
    @pytest.mark.parametrize("loss", [three_keys, mean_of_each_sample])
    def test_a_step_needs_to_know_nothing_of_packing(self, loss: Loss) -> None:
        job, tokens = ragged(PACKED, model=gpt2(), loss=loss), []
        job.model.transformer.h[0].register_forward_pre_hook(
            lambda _, args: tokens.append(args[0].shape[:2].numel())
        )
        assert_same_run(self.train(job), plain_loop(ragged(model=gpt2(), loss=loss)))
        assert tokens[-1] < samples.pad(job.rows[8:12])["input_ids"].numel()

    def test_a_step_that_passes_no_mask_is_not_packed(self) -> None:
        fixed = self.train(ragged(PACKED, loss=no_mask))
        assert_same_run(fixed, plain_loop(ragged(loss=no_mask)))
        assert "packing: no 2D attention_mask" in fixed.topics("collate", "warning")

    def test_a_model_that_leaks_is_not_packed(self) -> None:
        job = ragged(PACKED, loss=three_keys)
        job.model.model.norm.register_forward_hook(lambda _, args, out: out + out.roll(1, 1))
        with pytest.raises(FixkitError, match="leaks"):
            self.train(job)

    def test_a_completion_mask_reaches_the_labels(self) -> None:
        rows = [
            {**row, "labels": row["input_ids"], "completion_mask": [n >= 0 for n in row["labels"]]}
            for row in samples.rows(ragged=True)
        ]
        config = {**CHUNKED, "collate": {"apply_masks": True}}
        assert_same_run(self.train(ragged(config, rows=rows)), plain_loop(ragged()))

    def test_data_with_no_label_token_stops(self) -> None:
        rows = [{**row, "labels": [-100] * samples.LENGTH} for row in samples.rows()]
        with pytest.raises(FixkitError, match="no label tokens"):
            self.train(Job(CHUNKED, rows=rows))
