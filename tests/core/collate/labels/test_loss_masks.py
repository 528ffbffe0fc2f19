"""Loss masks reach the labels, in the guard and in the Collator."""

import pytest
import torch

from fixkit import Collator
from tests.core.collate.helpers import findings, guarded, messages, padding

X = -100
MASKED = [
    {"input_ids": [5, 6, 7, 8], "assistant_masks": [0, 1, 0, 1]},
    {"input_ids": [9, 10], "assistant_masks": [0, 1]},
]


def joining(samples):
    ids = torch.tensor([[token for sample in samples for token in sample["input_ids"]]])
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize(
    ("collate", "labels"),
    [
        (padding(), [[X, 6, X, 8], [X, 10, X, X]]),
        (padding("left"), [[X, 6, X, 8], [X, X, X, 10]]),
        (padding(shift=True), [[6, X, 8], [10, X, X]]),
        (padding("left", shift=True), [[6, X, 8], [X, X, 10]]),
        (joining, [[X, 6, X, 8, X, 10]]),
    ],
)
def test_a_mask_that_the_collator_ignores_reaches_the_labels(collate, labels):
    guard, report = guarded(collate)
    batch = guard(MASKED)
    assert batch["labels"].tolist() == labels
    assert torch.equal(batch["input_ids"], collate(MASKED)["input_ids"])
    assert findings(report, "fixed") == {("collate.apply_masks", "")}
    assert "assistant_masks" in messages(report, "fixed")


def test_a_mask_is_left_where_that_is_asked_for_or_the_tokens_moved():
    off, report = guarded(padding(), apply_masks=False)
    assert torch.equal(off(MASKED)["labels"], padding()(MASKED)["labels"])
    assert findings(report, "warning") == {("collate.apply_masks", "")}

    sorting, report = guarded(lambda samples: padding()(samples[::-1]))
    assert torch.equal(sorting(MASKED)["labels"], padding()(MASKED[::-1])["labels"])
    assert findings(report, "warning") == {("collate.apply_masks", "unaligned assistant_masks")}

    whole = padding()
    whole.completion_only_loss = False
    batch = guarded(whole)[0]([{"input_ids": [5, 6], "completion_mask": [0, 1]}])
    assert batch["labels"].tolist() == [[5, 6]]


@pytest.mark.parametrize("own_labels", [False, True])
def test_the_collator_applies_a_mask(own_labels):
    samples = [
        {**sample, "labels": sample["input_ids"]} if own_labels else sample for sample in MASKED
    ]
    assert Collator()(samples)["labels"].tolist() == [[X, 6, X, 8], [X, 10, X, X]]


def test_the_collator_applies_a_mask_to_shifted_labels():
    samples = [{**sample, "labels": [*sample["input_ids"][1:], 1]} for sample in MASKED]
    assert Collator()(samples)["labels"].tolist() == [[6, X, 8, 1], [10, 1, X, X]]


@pytest.mark.parametrize(
    "change", [{"assistant_masks": [0, 1]}, {"labels": [7, 7]}, {"labels": [20, 21, 22, 23]}]
)
def test_a_mask_that_the_collator_cannot_apply_is_named(change):
    samples = [{**MASKED[0], "labels": MASKED[0]["input_ids"], **change}]
    with pytest.warns(UserWarning, match="'assistant_masks' .* not applied"):
        Collator()(samples)
    guard, report = guarded(Collator())
    guard(samples)
    assert ("collate.apply_masks", "unaligned assistant_masks") in findings(report, "warning")
