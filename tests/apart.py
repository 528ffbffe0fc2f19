"""Checks of running samples apart, which each trainer's tests run through its driver.

The fields have names that fixkit cannot know, so it may not pad them.
"""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import distributed, nn

from fixkit import FixkitError
from fixkit.testing import Job, Outcome, assert_same_weights, samples

QUIET = {"report": False}
UNWEIGHTED = [
    {"loss": False},
    {"loss": {"weigh_by_tokens": False}},
    {"mode": "exact"},
]


def row(length, labels=None, seed=0):
    """A sample whose last ``labels`` tokens are trained."""
    rng = random.Random(100 * length + seed)
    ids = [rng.randrange(2, samples.VOCAB) for _ in range(length + 1)]
    skipped = 0 if labels is None else length - labels
    return {
        "source": ids[:-1],
        "target": [-100] * skipped + ids[1 + skipped :],
        "score": rng.random(),
    }


def rows(*lengths):
    return [row(length, seed=place) for place, length in enumerate(lengths)]


def logits(model, batch):
    return model(input_ids=batch["source"]).logits


def token_mean(model, batch, **options):
    return F.cross_entropy(logits(model, batch).flatten(0, 1), batch["target"].flatten(), **options)


def token_sum(model, batch):
    return token_mean(model, batch, reduction="sum") / 16


def masked_mean(model, batch):
    mask = (batch["target"] != -100).flatten()
    return (token_mean(model, batch, reduction="none") * mask).sum() / mask.sum()


def sum_over_batch_size(model, batch):
    return token_sum(model, batch) / len(batch["source"])


def mean_of_samples(model, batch):
    pairs = zip(logits(model, batch), batch["target"], strict=True)
    return sum(F.cross_entropy(*pair) for pair in pairs) / len(batch["source"])


def two_terms(model, batch):
    """The second is a mean over tokens that the data picks."""
    scores, even = logits(model, batch), batch["source"] % 2 == 0
    spread = (scores.logsumexp(-1) * even).sum() / even.sum().clamp(min=1)
    return F.cross_entropy(scores.transpose(1, 2), batch["target"]) + 0.1 * spread


def weighted_samples(model, batch):
    """In a batch of one, each sample's value looks like a term of the loss."""
    return (-F.logsigmoid(logits(model, batch)[:, -1, 0]) * batch["score"]).mean()


def contrastive(model, batch):
    vectors = logits(model, batch).mean(1)
    return F.cross_entropy(vectors @ vectors.T / 100, torch.arange(len(vectors)))


def ranking(model, batch):
    rewards, scores = logits(model, batch).mean((1, 2)), batch["score"]
    pairs = F.softplus(rewards[None] - rewards[:, None]) * (scores[:, None] > scores[None])
    return token_mean(model, batch) + 0.01 * pairs.sum()


def centred_rewards(model, batch):
    advantages = batch["score"] - batch["score"].mean()
    return token_mean(model, batch) + (advantages * logits(model, batch)[:, -1, 0]).mean()


def normalised_weights(model, batch):
    losses = token_mean(model, batch, reduction="none").view(len(batch["score"]), -1).mean(1)
    return (losses * batch["score"]).sum() / batch["score"].sum()


def halves(model, batch):
    rewards = logits(model, batch).mean((1, 2))
    half = len(rewards) // 2
    return -F.logsigmoid(rewards[:half] - rewards[half : 2 * half]).mean()


def mixup(model, batch):
    scores = logits(model, batch)
    mixed = 0.7 * scores + 0.3 * scores[torch.randperm(len(scores))]
    return F.cross_entropy(mixed.transpose(1, 2), batch["target"])


def hardest(model, batch):
    """Of one sample or two, it keeps all."""
    losses = token_mean(model, batch, reduction="none").view(len(batch["score"]), -1).mean(1)
    return losses.topk(math.ceil(0.7 * len(losses))).values.mean()


def triplets(model, batch):
    """The added term is 0 unless three samples differ."""
    rewards, scores = logits(model, batch).mean((1, 2)), batch["score"]
    between = (scores[:, None] > scores).any(1) & (scores[:, None] < scores).any(1)
    return token_mean(model, batch) + ((rewards - rewards.mean()).square() * between).sum()


def own_loss(model, batch):
    return model(input_ids=batch["source"], labels=batch["source"]).loss


def with_batch_norm():
    model = samples.llama()
    model.model.norm = nn.Sequential(Transposed(), nn.BatchNorm1d(16), Transposed())
    return model


class Transposed(nn.Module):
    def forward(self, values):
        return values.transpose(1, 2)


def with_router_loss():
    torch.manual_seed(0)
    sizes = {"vocab_size": samples.VOCAB, "hidden_size": 16, "intermediate_size": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    router = {"num_local_experts": 4, "output_router_logits": True, "initializer_range": 0.2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **layers, **router))


WEIGHTS = {
    token_mean: "tokens",
    masked_mean: "tokens",
    token_sum: "sum",
    sum_over_batch_size: "samples",
    mean_of_samples: "samples",
    two_terms: "samples",
    weighted_samples: "samples",
}
COMPARING = [
    (contrastive, samples.llama),
    (ranking, samples.llama),
    (centred_rewards, samples.llama),
    (normalised_weights, samples.llama),
    (halves, samples.llama),
    (mixup, samples.llama),
    (hardest, samples.llama),
    (triplets, samples.llama),
    (token_mean, with_batch_norm),
    (own_loss, with_router_loss),
]


def job(data, loss=token_mean, config=(), **more):
    settings = {"batch_size": len(data), "steps": 2, "lr": 0.2, **more}
    return Job(
        None if config is None else {**QUIET, **dict(config)}, rows=data, loss=loss, **settings
    )


def one_at_a_time(job, ranks=1):
    """Each update is one large batch, of samples that are run alone."""
    model, losses = job.model, []
    optimizer = job.make_optimizer(model.parameters())
    size, kind = job.batch_size * job.accumulate * ranks, WEIGHTS[job.loss]
    updates = [job.rows[start : start + size] for start in range(0, len(job.rows), size)]
    for step in range(job.steps):
        batches = [samples.stack([one]) for one in updates[step % len(updates)]]
        counts = [int((batch["target"] != -100).sum()) for batch in batches]
        weights = {
            "tokens": [count / sum(counts) for count in counts],
            "samples": [1 / len(batches)] * len(batches),
            "sum": [1 / (job.accumulate * ranks)] * len(batches),
        }[kind]
        pairs = zip(batches, weights, strict=True)
        loss = sum(job.loss(model, batch) * weight for batch, weight in pairs if weight)
        loss.backward()
        if job.clip:
            nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return Outcome(losses, model.state_dict())


def assert_right(train, job, ranks=1, model=samples.llama, **arguments):
    outcome = train(dataclasses.replace(job, model=model()), **arguments)
    right = one_at_a_time(dataclasses.replace(job, model=model()), ranks)
    assert_same_weights(outcome, right)
    return outcome, right


def ran_apart(report):
    found = [f for f in report.findings if (f.fix, f.effect) == ("collate", "rescued")]
    return any((f.status, f.setting) == ("fixed", "collate.pad_ragged") for f in found)


def assert_stops(train, job, **arguments):
    """It names the way out, before any update."""
    before = {name: value.clone() for name, value in job.model.state_dict().items()}
    with pytest.raises(FixkitError, match=r"collate\.fill"):
        train(job, **arguments)
    torch.testing.assert_close(job.model.state_dict(), before, rtol=0, atol=0)


class Checks:
    """A subclass gives ``train``."""

    def test_they_fail_without_fixkit_and_under_observe(self):
        for config in (None, {"mode": "observe"}):
            with pytest.raises(RuntimeError, match="equal size"):
                self.train(job(rows(4, 9), config=config))

    @pytest.mark.parametrize("loss", WEIGHTS)
    def test_the_update_is_that_of_the_samples_one_at_a_time(self, loss):
        outcome, _ = assert_right(self.train, job(rows(4, 19, 4, 7), loss))
        assert ran_apart(outcome.report)
        assert not outcome.messages("warning")

    @pytest.mark.parametrize("config", [*UNWEIGHTED, {"loss": {"chunk_tokens": 4}}])
    def test_it_needs_no_other_fix(self, config):
        assert_right(self.train, job(rows(4, 19, 7), config=config))

    @pytest.mark.parametrize("loss", [token_mean, masked_mean, token_sum])
    @pytest.mark.parametrize("place", [0, 2])
    def test_a_sample_with_no_label_adds_nothing(self, loss, place):
        data = rows(9, 14)
        data.insert(place, row(3, labels=0))
        assert_right(self.train, job(data, loss))

    @pytest.mark.parametrize("seed", range(8))
    def test_random_samples_with_accumulation_and_clipping(self, seed):
        rng = random.Random(seed)
        loss = rng.choice([token_mean, token_mean, masked_mean, token_sum, two_terms])
        size, accumulate = rng.randint(2, 4), rng.randint(1, 3)
        lengths = [rng.choice([3, 3, 3, 8, 21]) for _ in range(2 * size * accumulate)]
        data = [row(n, rng.randint(1, n), place) for place, n in enumerate(lengths)]
        if loss is two_terms:  # A batch that stacks is weighted by the step itself.
            data = [row(3 + place) for place in range(len(lengths))]
        settings = {"accumulate": accumulate, "clip": rng.choice([None, 0.5]), "steps": 3}
        assert_right(self.train, job(data, loss, batch_size=size, **settings))

    def test_with_a_scaler(self):
        def in_fp32(model, batch):
            with torch.autocast("cpu", enabled=False):
                return token_mean(getattr(model, "module", model), batch)

        settings = {"batch_size": 2, "accumulate": 2, "steps": 1}
        outcome = self.train(job(rows(4, 19, 7, 5), in_fp32, scaler=True, **settings))
        right = one_at_a_time(job(rows(4, 19, 7, 5), **settings))
        torch.testing.assert_close(outcome.weights, right.weights, rtol=0, atol=2e-3)

    @pytest.mark.parametrize(("loss", "model"), COMPARING)
    def test_a_step_that_compares_samples_stops(self, loss, model):
        assert_stops(self.train, job(rows(6, 11, 8, 13), loss, model=model()))

    def test_a_term_that_starts_later_is_tested_too(self):
        model = samples.llama()
        start = model.lm_head.weight.detach().clone()

        def after_a_warm_up(wrapped, batch):
            loss = token_mean(wrapped, batch)
            is_first = torch.equal(model.lm_head.weight, start)
            return loss if is_first else loss + contrastive(wrapped, batch)

        with pytest.raises(FixkitError, match="compares samples"):
            self.train(job(rows(6, 11), after_a_warm_up, model=model))
        assert not torch.equal(model.lm_head.weight, start)

    def test_the_test_of_the_step_leaves_no_trace(self):
        def noisy():
            model = samples.llama(attention_dropout=0.3)
            model.model.norm = nn.Sequential(nn.Dropout(0.3), model.model.norm)
            model.calls = []
            return model

        def counted(model, batch):
            model.calls.append((batch["source"].shape, torch.get_rng_state()))
            loss = token_mean(model, batch)
            model.calls.append(torch.get_rng_state())
            return loss

        model = noisy()
        self.train(job(rows(4, 19, 7), counted, model=model, steps=1))
        assert [shape for shape, _ in model.calls[::2]] == [(1, 4), (1, 19), (1, 7)]
        for ended, (_, began) in zip(model.calls[1::2], model.calls[2::2], strict=False):
            assert torch.equal(ended, began)

    def test_bad_data_raises_as_at_batch_size_one(self):
        data = rows(4, 9, 6)
        data[1]["target"].pop()
        with pytest.raises((ValueError, FixkitError)):
            self.train(job(data))


def with_checkpointing():
    model = samples.llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


class Scaled(nn.Module):
    """Saves a buffer for its backward pass. DDP writes to buffers in each forward pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full([16], 0.9))

    def forward(self, values):
        return values * self.scale


def with_a_buffer():
    model = samples.llama()
    model.model.norm = nn.Sequential(model.model.norm, Scaled())
    return model


def on_two_ranks(train, by_sample, checkpointing=True):
    """Rank 0 stacks and rank 1 does not; then the other way; then 2 shapes against 3."""
    first = [(5, 5, 5), (4, 9, 13), (7, 7, 3), (6, 6, 6)]
    second = [(4, 12, 7), (8, 8, 8), (3, 9, 14), (6, 6, 6)]
    pairs = zip(first, second, strict=True)
    if by_sample:
        lengths = [n for own, other in pairs for both in zip(own, other, strict=True) for n in both]
    else:
        lengths = [n for own, other in pairs for n in (*own, *other)]
    data = rows(*lengths)
    data[-1] = row(4, labels=0)

    for accumulate, model in (
        (1, with_a_buffer),
        (2, with_checkpointing if checkpointing else samples.llama),
    ):
        settings = {"batch_size": 3, "accumulate": accumulate, "steps": 4, "sharding": "ddp"}
        assert_right(train, job(data, **settings), ranks=2, model=model)

    def with_a_barrier(model, batch):
        distributed.barrier()
        return token_sum(model, batch)

    settings = {"batch_size": 3, "steps": 3, "sharding": "ddp", "config": {"loss": False}}
    outcome = train(job(data, with_a_barrier, **settings))
    assert_same_weights(outcome, one_at_a_time(job(data, token_sum, **settings), ranks=2))

    def with_a_collective(model, batch):
        distributed.all_reduce(torch.ones(1))
        return token_mean(model, batch)

    ragged = rows(3, 4, 5, 6)
    assert_stops(train, job(ragged, with_a_collective, batch_size=2, sharding="ddp"))
