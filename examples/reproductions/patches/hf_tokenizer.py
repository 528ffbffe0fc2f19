"""transformers: pad with EOS where a tokenizer has no pad token, and still train on the real EOS.

Left to fixkit: collators of one's own that mask by the pad id, a classifier's pad_token_id, added
tokens, and ids in the model's config that disagree with the tokenizer.
"""

import functools
from unittest import mock

from transformers import DataCollatorForLanguageModeling, Trainer

unpatched_init = Trainer.__init__
unpatched_call = DataCollatorForLanguageModeling.torch_call


@functools.wraps(unpatched_init)
def __init__(self, *args, **kwargs):
    unpatched_init(self, *args, **kwargs)
    tokenizer = getattr(self.data_collator, "tokenizer", None)
    if getattr(tokenizer, "eos_token", None) and tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def torch_call(self, examples):
    """This collator masks labels by the pad id. Mask them by position."""
    batch, tokenizer = unpatched_call(self, examples), self.tokenizer
    pads_with_eos = tokenizer.pad_token_id == tokenizer.eos_token_id
    if pads_with_eos and not self.mlm and "attention_mask" in batch:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


PATCHES = [
    mock.patch.object(Trainer, "__init__", __init__),
    mock.patch.object(DataCollatorForLanguageModeling, "torch_call", torch_call),
]
