"""Training data with no label tokens stops the run where that is certain, and else warns."""

import pickle

import pytest
from torch.utils.data import Dataset, IterableDataset

from fixkit import Collator, FixkitError
from tests.core.collate.labels.helpers import X, loader_of, outcomes, warned

EMPTY = {"input_ids": [5, 6], "labels": [5, X]}  # Nothing predicts a first token.
FULL = {"input_ids": [5, 6], "labels": [X, 6]}
CERTAIN = {"training": True, "facts": {"own_loss": True}}


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = iter(samples)

    def __iter__(self):
        return self.samples


class Counting(Dataset):
    reads = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.reads += 1
        return EMPTY


def test_stored_data_with_no_label_tokens_stops_at_the_first_batch():
    loader, report = loader_of(Collator(), [EMPTY] * 5, **CERTAIN)
    for collate in (loader.collate_fn, pickle.loads(pickle.dumps(loader.collate_fn))):
        with pytest.raises(FixkitError, match="training data has no label tokens"):
            collate([EMPTY])
    assert outcomes(report) == {("stopped", "none", "require_targets")}


@pytest.mark.parametrize(
    ("collate", "data", "options"),
    [
        (Collator(), Stream([EMPTY] * 1030), CERTAIN),
        (Collator(), Counting(), CERTAIN),
        (lambda samples: Collator()(samples), [EMPTY] * 6, CERTAIN),
        (Collator(), [EMPTY] * 6, {"training": True}),
        (
            Collator(),
            [EMPTY] * 6,
            {"training": True, "facts": {"own_loss": True, "sharding": "ddp"}},
        ),
        (Collator(), [EMPTY] * 6, {**CERTAIN, "mode": "observe"}),
    ],
    ids=["stream", "computed", "own collator", "own loss", "ranks", "observe"],
)
def test_doubt_is_a_warning_and_reads_no_sample(collate, data, options):
    loader, report = loader_of(collate, data, **options)
    assert len(list(iter(loader))) == (515 if isinstance(data, Stream) else 3)
    assert getattr(data, "reads", 6) == 6
    assert outcomes(report) == warned("require_targets")


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ([EMPTY] * 1100 + [FULL], CERTAIN),
        (Stream([EMPTY] * 1100 + [FULL]), CERTAIN),
        ([EMPTY] * 6, {**CERTAIN, "training": False}),
        ([EMPTY] * 6, {**CERTAIN, "require_targets": False}),
    ],
)
def test_sparse_labels_and_evaluation_get_no_warning(data, options):
    loader, report = loader_of(Collator(), data, **options)
    list(iter(loader))
    assert not outcomes(report)
