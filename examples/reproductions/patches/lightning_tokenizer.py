"""Lightning: pad with EOS where a collator's tokenizer has no pad token, and still train on EOS.

Left to fixkit: a tokenizer that is not collate_fn.tokenizer, a classifier's pad_token_id, added
tokens, and ids in the model's config that disagree with the tokenizer.
"""

import functools
from collections.abc import Mapping
from unittest import mock

from lightning.pytorch.strategies import Strategy

unpatched = Strategy.process_dataloader


def process_dataloader(self, dataloader):
    tokenizer = getattr(getattr(dataloader, "collate_fn", None), "tokenizer", None)
    if getattr(tokenizer, "eos_token", None) and tokenizer.pad_token in (None, tokenizer.eos_token):
        tokenizer.pad_token = tokenizer.eos_token
        if not getattr(dataloader.collate_fn, "mlm", False):
            dataloader.collate_fn = functools.partial(keeping_eos, dataloader.collate_fn)
    return unpatched(self, dataloader)


def keeping_eos(collate_fn, samples):
    """A collator that masks labels by the pad id also masks each EOS that follows a label."""
    batch, eos = collate_fn(samples), collate_fn.tokenizer.eos_token_id
    keys = ("input_ids", "attention_mask", "labels")
    if not isinstance(batch, Mapping) or not all(key in batch for key in keys):
        return batch
    ids, mask, labels = (batch[key] for key in keys)
    if ids.shape == labels.shape and ((labels == ids) | (labels == -100)).all():
        is_end = (ids[:, 1:] == eos) & mask[:, 1:].bool() & (labels[:, :-1] != -100)
        labels[:, 1:][is_end] = eos
    return batch


PATCHES = [mock.patch.object(Strategy, "process_dataloader", process_dataloader)]
