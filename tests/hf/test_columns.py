"""Columns that the Trainer prunes reach fixkit, and never the user's collator."""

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
    report = None if config is None else fixkit.apply(trainer, config)
    batch = next(iter(trainer.get_eval_dataloader(rows)))
    assert trainer.data_collator is collator
    return batch, report


def masked(name, **more):
    return [
        {"input_ids": [5, 6, 7, 1], name: [0, 0, 1, 1], "messages": chats.chat("q", "a"), **more},
        {"input_ids": [8, 9, 7, 1], name: [0, 1, 1, 1], "messages": chats.chat("q"), **more},
    ]


@KINDS
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask"])
def test_a_dropped_mask_gets_a_warning_and_is_applied_on_request(kind, name):
    rows, inner = (
        kind(masked(name)),
        transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False),
    )

    def collator(samples):
        assert set(samples[0]) == {"input_ids"}
        return inner(samples)

    batch, report = first_batch(rows, collator)
    assert batch["labels"].tolist() == [[5, 6, 7, 1], [8, 9, 7, 1]]
    assert {setting for _, setting, _ in tiny.warned_of(report)} == {"collate.apply_masks"}
    for each, config in [(collator, {"collate": {"apply_masks": True}}), (fixkit.Collator(), {})]:
        batch, _ = first_batch(rows, each, {**tiny.CHUNKED, **config})
        assert set(batch) == KEYS
        assert batch["labels"].tolist() == [[-100, -100, 7, 1], [-100, 9, 7, 1]]


@KINDS
@pytest.mark.parametrize(("mode", "more"), [("observe", {}), ("fix", {"labels": [5, 6, 7, 1]})])
def test_the_collator_gets_no_column_that_it_can_do_without(kind, mode, more):
    rows = kind(masked("completion_mask", **more))
    batch, _ = first_batch(rows, fixkit.Collator(), {**tiny.CHUNKED, "mode": mode})
    torch.testing.assert_close(batch, first_batch(rows, fixkit.Collator(), None)[0])


def test_a_transform_gets_the_columns_that_it_gets_without_fixkit():
    rows = datasets.Dataset.from_list(masked("completion_mask")).with_transform(
        lambda columns: {"input_ids": [[len(columns)]] * len(columns["input_ids"])}
    )
    batch, _ = first_batch(rows, transformers.default_data_collator)
    assert batch["input_ids"].tolist() == [[1], [1]]


@pytest.mark.parametrize("removes", [True, False])
def test_a_mask_that_trl_was_told_to_ignore_gets_no_warning(removes):
    trl = pytest.importorskip("trl")
    rows = datasets.Dataset.from_list([{"prompt": "w5 w6 w7", "completion": " w8 w9"}] * 4)
    flags = {"completion_only_loss": False, "remove_unused_columns": removes, "bf16": False}
    arguments = trl.SFTConfig(**tiny.settings(**flags))
    trainer = trl.SFTTrainer(
        tiny.llama(), arguments, train_dataset=rows, processing_class=tiny.tokenizer()
    )
    report = fixkit.apply(trainer, tiny.CHUNKED)
    assert next(iter(trainer.get_train_dataloader()))["labels"][0].tolist() == [5, 6, 7, 8, 9, 1]
    assert not {fix for fix, _, _ in tiny.warned_of(report)} & {"collate", "tokenizer"}


@KINDS
@pytest.mark.parametrize(
    "sample", [{"messages": chats.chat("q", "a")}, {"prompt": "q", "completion": "a"}]
)
def test_text_reaches_the_collator(kind, sample):
    collator = fixkit.Collator(chats.tokenizer())
    batch, report = first_batch(kind([{**sample, "number": 3}]), collator)
    assert "rescued" in {f.effect for f in report.findings if f.fix == "collate"}
    torch.testing.assert_close(dict(batch), dict(collator([sample])))
