"""Random ragged samples give the gradients of those samples one at a time, or a clear stop."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import default_collate

from fixkit import FixkitError
from fixkit.adapting import SplitBatch
from tests.core.collate.rescuing import rescuing

VOCAB = 16
FILL = {"input_ids": 0, "attention_mask": 0, "labels": -100, "weights": 0.0}
WAYS = {
    "apart": ({}, True),
    "fill": ({"fill": FILL}, False),
    "some fill": ({"fill": {"input_ids": 0}}, True),
    "forced": ({"pad_ragged": True}, True),
    "none": ({}, False),
}


class Tagger(nn.Module):
    """Each token sees the mean of those that the mask keeps, so unmasked padding would show."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(VOCAB, 4), nn.Linear(4, VOCAB)

    def forward(self, input_ids, attention_mask, labels, weights=1.0):
        hidden, mask = self.embed(input_ids), attention_mask[..., None]
        logits = self.head(hidden + (hidden * mask).sum(1, True) / mask.sum(1, True))
        return (F.cross_entropy(logits.mT, labels, reduction="none") * weights).sum()


def stacking(samples):
    return {key: torch.stack([torch.as_tensor(s[key]) for s in samples]) for key in samples[0]}


def deriving(samples):
    batch = stacking(samples)
    return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}


def appending(samples):
    batch = stacking(samples)
    return {key: F.pad(value, (0, 1), value=1) for key, value in batch.items()}


def last_only(samples):
    batch = stacking(samples)
    batch["labels"][:, :-1] = -100
    return batch


def draw(rng):
    collate = rng.choice([default_collate, stacking, deriving, appending, last_only])
    wraps = [np.array, torch.tensor, *([] if collate is default_collate else [list])]
    wrap, weighted = rng.choice(wraps), rng.random() < 0.5
    samples = []
    for length in rng.sample(range(2, 9), rng.randint(3, 5)):
        sample = {
            "input_ids": rng.choices(range(VOCAB), k=length),
            "attention_mask": [1] * length,
            "labels": rng.choices([-100, *range(VOCAB)], k=length),
        }
        if weighted:
            sample["weights"] = [rng.randint(1, 4) / 4 for _ in range(length)]
        samples.append(sample)
    return collate, samples, wrap


def wrapped(samples, wrap):
    def convert(value):
        try:
            return wrap(value)
        except (TypeError, ValueError, RuntimeError):
            return value

    return [{key: convert(value) for key, value in sample.items()} for sample in samples]


def gradient(model, batches):
    loss = sum(model(**batch) for batch in batches)
    return parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))


def guard_for(way, collate, model):
    settings, apart = WAYS[way]
    return rescuing(collate, {"collate": settings}, model=model, apart=apart)


@pytest.mark.parametrize("way", WAYS)
def test_good_samples(way):
    model, padded = Tagger(), 0
    for seed in range(25):
        collate, samples, wrap = draw(random.Random(seed))
        samples = wrapped(samples, wrap)
        with pytest.raises((RuntimeError, ValueError)):
            collate(samples)
        guard, _ = guard_for(way, collate, model)
        if way == "none":
            with pytest.raises(FixkitError, match=r"'input_ids'.*collate\.fill"):
                guard(samples)
            continue
        batch = guard(samples)
        padded += not isinstance(batch, SplitBatch)
        found = gradient(model, batch.parts if isinstance(batch, SplitBatch) else [batch])
        expected = gradient(model, [collate([sample]) for sample in samples])
        torch.testing.assert_close(found, expected, msg=f"seed {seed}")
    assert (padded > 0) == (way in ("fill", "forced"))


FAULTS = {
    "missing": ("labels", None),
    "None": ("labels", lambda value: None),
    "a None among numbers": ("input_ids", lambda value: [*value[1:], None]),
    "a string among numbers": ("input_ids", lambda value: [*value[1:], "7"]),
    "a string": ("input_ids", str),
    "rank": ("input_ids", lambda value: [value]),
    "a scalar": ("labels", lambda value: 3),
    "dtype": ("input_ids", lambda value: [float(item) for item in value]),
    "NaN": ("weights", lambda value: [float("nan"), *value[1:]]),
    "empty": ("input_ids", lambda value: []),
    "a short mask": ("attention_mask", lambda value: value[1:]),
    "short labels": ("labels", lambda value: value[1:]),
    "long labels": ("labels", lambda value: [*value, 1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_corrupt_sample_is_named(fault):
    key, corrupt = FAULTS[fault]
    model = Tagger()
    model.can_generate = lambda: False  # It is known to have no decoder.
    for seed in range(12):
        rng = random.Random(seed)
        collate, samples, wrap = draw(rng)
        if key not in samples[0] or (collate, key) == (deriving, "attention_mask"):
            continue
        index = rng.randrange(len(samples))
        value = samples[index].pop(key)
        if corrupt is not None:
            samples[index][key] = corrupt(value)
        guard, report = guard_for(rng.choice(list(WAYS)), collate, model)
        with pytest.raises(Exception):  # noqa: B017, PT011 - The sample's own error may go on.
            guard(wrapped(samples, wrap))
        (stop,) = [found for found in report.findings if found.status == "stopped"]
        assert stop.seen.startswith(f"Sample {index} "), seed
        assert key in stop.seen or "even alone" in stop.seen, seed
