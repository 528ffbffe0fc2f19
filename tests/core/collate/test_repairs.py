"""Masks of targets, a second BOS, and data with no target, in the guard and in the Collator."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import fixkit
from fixkit import Collator, FixkitError
from tests.core.collate.helpers import Bag, guarded, said, tokenizer

X, BOS = -100, 3
MASKED = [
    {"input_ids": [5, 6, 7, 8], "assistant_masks": [0, 1, 0, 1]},
    {"input_ids": [9, 10], "assistant_masks": [0, 1]},
]


def padding(side="right", shift=False):
    """Return a collator that trains on every token."""

    def collate(samples):
        rows = [sample["input_ids"] for sample in samples]
        fills = [[0] * (max(map(len, rows)) - len(row)) for row in rows]
        pairs = zip(rows, fills, strict=True)
        ids = torch.tensor([fill + row if side == "left" else row + fill for row, fill in pairs])
        labels = ids.masked_fill(ids == 0, X)
        if shift:
            ids, labels = ids[:, :-1], labels[:, 1:]
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    return collate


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
    assert "assistant_masks" in said(report, "fixed")


def test_a_mask_is_left_where_that_is_asked_for_or_the_tokens_moved():
    off, report = guarded(padding(), apply_masks=False)
    assert torch.equal(off(MASKED)["labels"], padding()(MASKED)["labels"])
    assert "turned off" in said(report, "warning")

    sorting, report = guarded(lambda samples: padding()(samples[::-1]))
    assert torch.equal(sorting(MASKED)["labels"], padding()(MASKED[::-1])["labels"])
    assert "cannot be found" in said(report, "warning")

    whole = padding()
    whole.completion_only_loss = False
    batch = guarded(whole)[0]([{"input_ids": [5, 6], "completion_mask": [0, 1]}])
    assert batch["labels"].tolist() == [[5, 6]]


@pytest.mark.parametrize("own_labels", [False, True])
def test_the_collator_applies_a_mask(own_labels):
    rows = [{**row, "labels": row["input_ids"]} if own_labels else row for row in MASKED]
    assert Collator()(rows)["labels"].tolist() == [[X, 6, X, 8], [X, 10, X, X]]


def test_the_collator_applies_a_mask_to_shifted_labels():
    rows = [{**row, "labels": [*row["input_ids"][1:], 1]} for row in MASKED]
    assert Collator()(rows)["labels"].tolist() == [[6, X, 8, 1], [10, 1, X, X]]


@pytest.mark.parametrize(
    "change", [{"assistant_masks": [0, 1]}, {"labels": [7, 7]}, {"labels": [20, 21, 22, 23]}]
)
def test_a_mask_that_the_collator_cannot_apply_is_named(change):
    rows = [{**MASKED[0], "labels": MASKED[0]["input_ids"], **change}]
    with pytest.warns(UserWarning, match="'assistant_masks' .* not applied"):
        Collator()(rows)
    guard, report = guarded(Collator())
    guard(rows)
    assert "'assistant_masks'" in said(report, "warning")


def adding_bos(adds=True):
    result = tokenizer(pad=0)
    result.bos_token_id, result.encode = BOS, lambda text: [BOS] * adds
    return result


def wrapped(collate, data=(), *, holder=None, training=False, **settings):
    session = fixkit.Session({"collate": settings, "report": False})
    loader = DataLoader(data, batch_size=2, collate_fn=collate)
    run = session.describe(Bag(), tokenizer=holder, training=True)
    session.wrap_loader(run, loader, training=training)
    return loader, session.report


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("other", [[BOS, BOS, 7], [BOS, 7, 8, 9, 10], [7, BOS, BOS]])
def test_a_second_bos_is_dropped(side, other):
    texts = [[BOS, BOS, 5, 6], other]
    loader, report = wrapped(padding(side), holder=adding_bos())
    batch = loader.collate_fn([{"input_ids": ids} for ids in texts])
    expected = [[BOS, 5, 6], other[1:] if other[:2] == [BOS, BOS] else other]
    for row, kept in enumerate(batch["attention_mask"].bool()):
        assert batch["input_ids"][row, kept].tolist() == expected[row]
        assert batch["labels"][row, kept].tolist()[1:] == expected[row][1:]
        assert (batch["labels"][row, ~kept] == X).all()
        assert kept[-1 if side == "left" else 0]
    assert "two BOS" in said(report, "fixed")

    with pytest.warns(UserWarning, match="two BOS"):
        own = Collator(adding_bos())(texts)
    assert [ids[kept == 1].tolist() for ids, kept in zip(*own.values(), strict=True)] == expected


def test_a_second_bos_stays_where_dropping_it_could_do_harm():
    rows = [{"input_ids": [BOS, BOS, 5]}]
    for collate, holder, settings, warned in [
        (padding(), adding_bos(False), {}, False),
        (padding(), adding_bos(), {"single_bos": False}, True),
        (lambda rows: {**padding()(rows), "start": torch.tensor([2])}, adding_bos(), {}, True),
    ]:
        loader, report = wrapped(collate, holder=holder, **settings)
        assert loader.collate_fn(rows)["input_ids"].tolist() == [[BOS, BOS, 5]]
        assert bool(said(report, "warning")) == warned
    with_start = Collator(adding_bos())
    with pytest.warns(UserWarning, match="two BOS"):
        assert with_start([{**rows[0], "start": 2}])["input_ids"].tolist() == [[BOS, BOS, 5]]


EMPTY = {"input_ids": [5, 6], "labels": [5, X]}  # Nothing predicts a first token.
FULL = {"input_ids": [5, 6], "labels": [X, 6]}


class Stream(IterableDataset):
    def __iter__(self):
        return iter([EMPTY] * 2000)


@pytest.mark.parametrize("data", [[EMPTY] * 5, Stream()], ids=["indexed", "streamed"])
def test_training_data_with_no_target_stops(data):
    loader, report = wrapped(Collator(), data, training=True)
    pickle.dumps(loader.collate_fn)
    with pytest.raises(FixkitError, match="training data has no target"):
        list(loader)
    assert said(report, "stopped")


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ([EMPTY] * 5 + [FULL], {"training": True}),
        ([EMPTY] * 6, {"training": False}),
        ([EMPTY] * 6, {"training": True, "require_targets": False}),
    ],
)
def test_batches_with_no_target_go_on_otherwise(data, settings):
    assert len(list(wrapped(Collator(), data, **settings)[0])) == 3


def test_the_eos_of_a_decoders_labels_is_restored():
    model = Bag()
    model.config = SimpleNamespace(is_encoder_decoder=True)

    def collate(samples):
        return {"input_ids": torch.tensor([[5, 6]]), "labels": torch.tensor([[7, X, X]])}

    batch = guarded(collate, model=model)[0]([{"input_ids": [5, 6], "labels": [7, 2]}])
    assert batch["labels"].tolist() == [[7, 2, X]]
