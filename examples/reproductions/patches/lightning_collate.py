"""Lightning: where a loader has torch's default collate, pad samples with a label for each token.

The padding goes on the right, masked and with no labels. The step must respect one or the other.

Left to fixkit: proving that it does; other fields of unequal size, classifiers, other collators.
"""

from collections.abc import Mapping
from unittest import mock

import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import Strategy
from torch.utils.data import default_collate

FILLS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0, "labels": -100}
unpatched = Strategy.process_dataloader


def process_dataloader(self, dataloader):
    if getattr(dataloader, "collate_fn", None) is default_collate:
        dataloader.collate_fn = padding_collate
    return unpatched(self, dataloader)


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


PATCHES = [mock.patch.object(Strategy, "process_dataloader", process_dataloader)]
