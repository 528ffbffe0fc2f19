"""Training data with no label tokens stops the run."""

import pickle

import pytest
from torch.utils.data import IterableDataset

from fixkit import Collator, FixkitError
from tests.core.collate.helpers import (
    findings,
    loader_with,
)

X = -100
EMPTY = {"input_ids": [5, 6], "labels": [5, X]}  # Nothing predicts a first token.
FULL = {"input_ids": [5, 6], "labels": [X, 6]}


class Stream(IterableDataset):
    def __iter__(self):
        return iter([EMPTY] * 2000)


@pytest.mark.parametrize("data", [[EMPTY] * 5, Stream()], ids=["indexed", "streamed"])
def test_training_data_with_no_label_tokens_stops(data):
    loader, report = loader_with(Collator(), data, training=True)
    pickle.dumps(loader.collate_fn)
    with pytest.raises(FixkitError, match="training data has no label tokens"):
        list(loader)
    assert findings(report, "stopped") == {("collate.require_targets", "")}


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ([EMPTY] * 5 + [FULL], {"training": True}),
        ([EMPTY] * 6, {"training": False}),
        ([EMPTY] * 6, {"training": True, "require_targets": False}),
    ],
)
def test_batches_with_no_label_tokens_go_on_otherwise(data, settings):
    assert len(list(loader_with(Collator(), data, **settings)[0])) == 3
