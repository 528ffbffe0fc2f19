"""Packed rows hold every sample once, whole and in order."""

import random

import pytest
import torch

from fixkit import Collator, FixkitError

pytestmark = pytest.mark.filterwarnings("ignore:fixkit")

X = -100


def test_unpacking_returns_every_sample():
    for seed in range(150):
        rng = random.Random(seed)
        samples = []
        for number in range(rng.randint(1, 12)):
            ids = rng.choices(range(9), k=rng.randint(1, 40))
            labels = [rng.choice([X, token]) for token in ids]
            samples.append({"input_ids": ids, "labels": labels, "owner": [number + 1] * len(ids)})
        batch = Collator(pack=True)(samples)
        assert batch["input_ids"].numel() <= Collator()(samples)["input_ids"].numel()
        assert (batch["labels"][batch["owner"] == 0] == X).all()
        for number, sample in enumerate(samples):
            own = batch["owner"] == number + 1
            assert own.any(1).sum() == 1
            assert batch["input_ids"][own].tolist() == sample["input_ids"], seed
            assert batch["labels"][own].tolist() == [X, *sample["labels"][1:]]
            assert batch["position_ids"][own].tolist() == list(range(len(sample["input_ids"])))


def test_labels_that_are_shifted_already_are_all_kept():
    texts = [[3, 4, 5, 6, 7], [5, 6, 7], [8, 9, 3]]
    batch = Collator(pack=True)([{"input_ids": t[:-1], "labels": t[1:]} for t in texts])
    assert batch["labels"].tolist() == [[4, 5, 6, 7], [6, 7, 9, 3]]


def test_padding_that_samples_came_with_is_dropped():
    samples = [
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1], "name": "a"},
        {"input_ids": [7, 8, 0, 0], "attention_mask": [1, 1, 0, 0], "name": "b"},
        {"input_ids": [3, 4, 5, 6], "attention_mask": [1, 1, 1, 1], "name": "c"},
    ]
    batch = Collator(pack=True)(samples)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8], [3, 4, 5, 6]]
    assert batch["labels"].tolist() == [[X, 6, X, 8], [X, 4, 5, 6]]
    assert batch["name"] == [["a", "b"], ["c"]]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"values": torch.ones(2)}, "needs text"),
        ({"input_ids": []}, "Sample 0 has no token"),
        ({"input_ids": [5, 6], "weight": 0.5}, "'weight' does not hold one value for each token"),
        ({"input_ids": [5, 6], "label": 1}, "'label' does not hold"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, "Sample 0 has a gap"),
        ({"input_ids": [5, 6], "attention_mask": [1, 0], "labels": [5, 6]}, "Sample 0 has labels"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "packed already"),
    ],
)
def test_what_cannot_be_packed_is_named(sample, message):
    with pytest.raises(FixkitError, match=message):
        Collator(pack=True)([sample])
