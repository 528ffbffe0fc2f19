"""Columns that the Trainer prunes still reach the labels."""

import datasets
import pytest
import torch
import transformers

import fixkit
from tests.hf import chats, tiny

pytestmark = pytest.mark.filterwarnings("ignore:fixkit")

KINDS = pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list], ids=["list", "table"])
KEYS = {"input_ids", "attention_mask", "labels"}


def first_batch(rows, collator, config=tiny.CHUNKED):
    trainer = tiny.trainer(tiny.llama(), train_dataset=rows, data_collator=collator)
    if config is not None:
        fixkit.apply(trainer, config)
    batch = next(iter(trainer.get_eval_dataloader(rows)))
    assert trainer.data_collator is collator
    return batch


@KINDS
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
def test_a_mask_reaches_the_labels(kind, ours, name):
    rows = [
        {"input_ids": [5, 6, 7, 1], name: [0, 0, 1, 1], "messages": chats.chat("q", "a")},
        {"input_ids": [8, 9, 1], name: [0, 1, 1], "messages": chats.chat("q")},
    ]
    unpatched = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    assert first_batch(kind(rows), unpatched, None)["labels"][0].tolist() == [5, 6, 7, 1]
    batch = first_batch(kind(rows), fixkit.Collator(tiny.tokenizer()) if ours else unpatched)
    assert set(batch) == KEYS
    assert batch["labels"].tolist() == [[-100, -100, 7, 1], [-100, 9, 1, -100]]


@KINDS
@pytest.mark.parametrize(
    "sample", [{"messages": chats.chat("q", "a")}, {"prompt": "q", "completion": "a"}]
)
def test_text_reaches_the_collator(kind, sample):
    collator = fixkit.Collator(chats.tokenizer())
    batch = first_batch(kind([{**sample, "number": 3}]), collator)
    torch.testing.assert_close(dict(batch), dict(collator([sample])))
