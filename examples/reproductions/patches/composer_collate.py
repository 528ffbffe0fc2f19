"""Composer: where a loader has torch's default collate, pad samples with a label for each token.

The padding goes on the right, masked and with no labels, so its id does not matter.

Left to fixkit: other fields of unequal size, classifiers, seq2seq, and other collators.
"""

import functools
from collections.abc import Mapping
from unittest import mock

import torch
import torch.nn.functional as F
from composer import DataSpec
from torch.utils.data import default_collate

FILLS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
unpatched = DataSpec.__init__


@functools.wraps(unpatched)
def __init__(self, *args, **kwargs):
    unpatched(self, *args, **kwargs)
    if getattr(self.dataloader, "collate_fn", None) is default_collate:
        self.dataloader.collate_fn = padding_collate


def padding_collate(samples):
    shapes = [token_shape(sample) for sample in samples]
    if None in shapes or len(set(shapes)) == 1:
        return default_collate(samples)
    (width,), padded = max(shapes), []
    for sample, (length,) in zip(samples, shapes, strict=True):
        padded.append(sample := {"attention_mask": [1] * length, **sample})
        for key in FILLS.keys() & sample.keys():
            sample[key] = F.pad(torch.as_tensor(sample[key]), (0, width - length), value=FILLS[key])
    return default_collate(padded)


def token_shape(sample):
    if not isinstance(sample, Mapping) or not {"input_ids", "labels"} <= sample.keys():
        return None
    shape, *others = {torch.as_tensor(sample[key]).shape for key in FILLS if key in sample}
    return shape if len(shape) == 1 and not others else None


PATCHES = [mock.patch.object(DataSpec, "__init__", __init__)]
