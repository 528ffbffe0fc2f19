"""A second BOS is dropped, in the guard and in the Collator."""

import pytest
import torch

from fixkit import Collator
from tests.core.collate.helpers import findings, loader_with, padding, tokenizer

X, BOS = -100, 3


def adding_bos(adds=True):
    result = tokenizer(pad=0)
    result.bos_token_id, result.encode = BOS, lambda text: [BOS] * adds
    return result


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("other", [[BOS, BOS, 7], [BOS, 7, 8, 9, 10], [7, BOS, BOS]])
def test_a_second_bos_is_dropped(side, other):
    texts = [[BOS, BOS, 5, 6], other]
    loader, report = loader_with(padding(side), tokenizer=adding_bos())
    batch = loader.collate_fn([{"input_ids": ids} for ids in texts])
    expected = [[BOS, 5, 6], other[1:] if other[:2] == [BOS, BOS] else other]
    for at, kept in enumerate(batch["attention_mask"].bool()):
        assert batch["input_ids"][at, kept].tolist() == expected[at]
        assert batch["labels"][at, kept].tolist()[1:] == expected[at][1:]
        assert (batch["labels"][at, ~kept] == X).all()
        assert kept[-1 if side == "left" else 0]
    assert findings(report, "fixed") == {("collate.single_bos", "")}

    with pytest.warns(UserWarning, match="two BOS"):
        own = Collator(adding_bos())(texts)
    assert [ids[kept == 1].tolist() for ids, kept in zip(*own.values(), strict=True)] == expected


def test_a_second_bos_stays_where_dropping_it_could_do_harm():
    samples = [{"input_ids": [BOS, BOS, 5]}]
    for collate, given, settings, warned in [
        (padding(), adding_bos(False), {}, False),
        (padding(), adding_bos(), {"single_bos": False}, True),
        (
            lambda samples: {**padding()(samples), "start": torch.tensor([2])},
            adding_bos(),
            {},
            True,
        ),
    ]:
        loader, report = loader_with(collate, tokenizer=given, **settings)
        assert loader.collate_fn(samples)["input_ids"].tolist() == [[BOS, BOS, 5]]
        assert findings(report, "warning") == ({("collate.single_bos", "")} if warned else set())
    with_start = Collator(adding_bos())
    with pytest.warns(UserWarning, match="two BOS"):
        assert with_start([{**samples[0], "start": 2}])["input_ids"].tolist() == [[BOS, BOS, 5]]
