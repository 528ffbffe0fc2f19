import pytest
import torch

from fixkit.fixes.collate.labels.shift import label_shift

X = -100


@pytest.mark.parametrize(
    ("labels", "mask", "expected"),
    [
        ([X, 6, 7, X], None, 0),
        ([X, X, X, X], None, 0),
        ([6, 7, X, X], None, 1),
        ([6, 7, 2, X], [1, 1, 1, 0], 1),
        ([6, 7, 2, X], None, None),
        ([X, X, X, 1], None, None),
        ([1, 0, 1, X], None, None),
        ([5, 6], None, None),
    ],
)
def test_labels_copy_the_ids_or_are_shifted_or_neither(labels, mask, expected):
    ids, mask = torch.tensor([[5, 6, 7, 0]]), mask and torch.tensor([mask])
    assert label_shift(ids, torch.tensor([labels]), mask) == expected
