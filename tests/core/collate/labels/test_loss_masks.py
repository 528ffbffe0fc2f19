"""Loss masks reach the labels, in the guard and in the Collator."""

import pytest
import torch

from fixkit import Collator
from tests.core.collate.labels.helpers import X, changed, checked, outcomes, padding, warned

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
def test_a_mask_that_the_collator_ignores_is_applied_only_on_request(collate, labels):
    guard, report = checked(collate)
    assert torch.equal(guard(MASKED)["labels"], collate(MASKED)["labels"])
    assert outcomes(report) == warned("apply_masks")

    guard, report = checked(collate, apply_masks=True)
    for _ in range(10):
        batch = guard(MASKED)
        assert batch["labels"].tolist() == labels
    assert torch.equal(batch["input_ids"], collate(MASKED)["input_ids"])
    assert outcomes(report) == changed("apply_masks")


def passing_on(samples):
    return {key: torch.tensor([sample[key] for sample in samples]) for key in samples[0]}


def choosing(samples, whole=True):
    batch = padding()(samples)
    if not whole:
        batch["labels"][torch.tensor([s["assistant_masks"] for s in samples]) == 0] = X
    return batch


@pytest.mark.parametrize(
    ("collate", "options", "expected"),
    [
        (passing_on, {}, set()),
        (passing_on, {"facts": {"own_loss": True}}, warned("apply_masks")),
        (choosing, {}, set()),
        (padding(), {"facts": {"decided_masks": ["assistant_masks"]}}, set()),
        (padding(), {"apply_masks": False}, set()),
        (padding(), {"apply_masks": True, "mode": "exact"}, warned("apply_masks")),
        (padding(), {"apply_masks": True, "mode": "observe"}, warned("apply_masks")),
    ],
)
def test_there_is_no_warning_where_other_code_has_the_mask(collate, options, expected):
    guard, report = checked(collate, **options)
    assert guard([{**MASKED[0], "labels": [5, 6, 7, 8]}])["labels"].tolist() == [[5, 6, 7, 8]]
    assert outcomes(report) == expected


def test_a_mask_is_not_applied_where_the_tokens_moved():
    sorting, report = checked(lambda samples: padding()(samples[::-1]), apply_masks=True)
    assert torch.equal(sorting(MASKED)["labels"], padding()(MASKED[::-1])["labels"])
    assert outcomes(report) == warned("apply_masks")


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
