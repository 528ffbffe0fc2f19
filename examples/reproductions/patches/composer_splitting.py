"""Composer: count and split by sample the nested batches that torch's default collate makes.

There every tensor has the samples on its first axis, at any depth, and so has a list of strings.

Left to fixkit: the batches of other collators, and counting the tokens of nested input_ids.
"""

import functools
from unittest import mock

from composer import DataSpec
from composer.core.data_spec import default_split_batch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

unpatched = DataSpec.__init__


@functools.wraps(unpatched)
def __init__(self, *args, **kwargs):
    unpatched(self, *args, **kwargs)
    has_defaults = self.get_num_samples_in_batch == self._default_get_num_samples_in_batch
    has_defaults &= self.split_batch is default_split_batch
    has_defaults &= self.batch_transforms == self._default_transforms
    is_batched = getattr(self.dataloader, "collate_fn", None) is default_collate
    if has_defaults and is_batched:
        self.get_num_samples_in_batch, self.split_batch = count_samples, split_batch


def count_samples(batch):
    return len(tree_leaves(batch, is_leaf=is_strings)[0])


def split_batch(batch, size):
    def part(start):
        return tree_map(lambda field: field[start : start + size], batch, is_leaf=is_strings)

    return [part(start) for start in range(0, count_samples(batch), size)]


def is_strings(value):
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str | bytes)


PATCHES = [mock.patch.object(DataSpec, "__init__", __init__)]
