"""A second BOS is dropped on request, and by the Collator."""

import pytest
import torch

from fixkit import Collator
from tests.core.collate.labels.helpers import (
    BOS,
    X,
    changed,
    checked,
    outcomes,
    padding,
    tokenizer,
    warned,
)

ADDING = {"tokenizer": tokenizer(pad=0, adds_bos=True)}
DOUBLED = [{"input_ids": [BOS, BOS, 5]}]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("other", [[BOS, BOS, 7], [BOS, 7, 8, 9, 10], [7, BOS, BOS]])
def test_a_second_bos_is_dropped(side, other):
    texts = [[BOS, BOS, 5, 6], other]
    guard, report = checked(padding(side), facts=ADDING, single_bos=True)
    batch = guard([{"input_ids": ids} for ids in texts])
    expected = [[BOS, 5, 6], other[1:] if other[:2] == [BOS, BOS] else other]
    for at, kept in enumerate(batch["attention_mask"].bool()):
        assert batch["input_ids"][at, kept].tolist() == expected[at]
        assert batch["labels"][at, kept].tolist()[1:] == expected[at][1:]
        assert (batch["labels"][at, ~kept] == X).all()
        assert kept[-1 if side == "left" else 0]
    assert outcomes(report) == changed("single_bos")

    with pytest.warns(UserWarning, match="two BOS"):
        own = Collator(ADDING["tokenizer"])(texts)
    assert [ids[kept == 1].tolist() for ids, kept in zip(*own.values(), strict=True)] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"facts": ADDING}, warned("single_bos")),
        ({"facts": ADDING, "single_bos": True, "mode": "exact"}, warned("single_bos")),
        ({"facts": ADDING, "single_bos": False}, set()),
        ({"single_bos": True}, set()),
    ],
)
def test_otherwise_it_stays(options, expected):
    guard, report = checked(padding(), **options)
    assert guard(DOUBLED)["input_ids"].tolist() == [[BOS, BOS, 5]]
    assert outcomes(report) == expected


@pytest.mark.parametrize("key", ["start", "labels"])
def test_it_stays_beside_a_field_that_may_be_a_position(key):
    def collate(samples):
        return {**padding()(samples), key: torch.tensor([2])}

    guard, report = checked(collate, facts=ADDING, single_bos=True)
    assert guard(DOUBLED)["input_ids"].tolist() == [[BOS, BOS, 5]]
    assert outcomes(report) == warned("single_bos")
    with pytest.warns(UserWarning, match="two BOS"):
        batch = Collator(ADDING["tokenizer"])([{**DOUBLED[0], key: 2}])
    assert batch["input_ids"].tolist() == [[BOS, BOS, 5]]
