"""transformers: let the default collator pad samples that have a label for each token.

The padding goes on the right, masked and with no labels, so its id does not matter.

Left to fixkit: other fields of unequal size, classifiers, seq2seq, and other collators.
"""

from collections.abc import Mapping
from unittest import mock

import torch
import torch.nn.functional as F
from transformers.data import data_collator

FILLS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
unpatched = data_collator.torch_default_data_collator


def torch_default_data_collator(features):
    if all(map(has_token_labels, features)):
        lengths = {len(sample["input_ids"]) for sample in features}
        if len(lengths) > 1:
            features = [padded(sample, max(lengths)) for sample in features]
    return unpatched(features)


def has_token_labels(sample):
    if not isinstance(sample, Mapping) or not {"input_ids", "labels"} <= sample.keys():
        return False
    shapes = {torch.as_tensor(sample[key]).shape for key in FILLS if key in sample}
    return len(shapes) == 1 and len(shapes.pop()) == 1


def padded(sample, width):
    length = len(sample["input_ids"])
    sample = {"attention_mask": [1] * length, **sample}
    for key in FILLS.keys() & sample.keys():
        sample[key] = F.pad(torch.as_tensor(sample[key]), (0, width - length), value=FILLS[key])
    return sample


PATCHES = [
    mock.patch.object(data_collator, "torch_default_data_collator", torch_default_data_collator)
]
