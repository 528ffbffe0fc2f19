"""The decoded sample that a report shows."""

import json
import pickle

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils.data import DataLoader, default_collate

import fixkit
from tests.hf import tiny

IDS = [5, 6, 7, 8, 1]


def shown(sample, model=None, tokenizer=None, config=None, through=lambda guard: guard):
    session = fixkit.Session({"report": False, **(config or {})})
    run = session.describe(model or tiny.llama(), tokenizer=tokenizer or tiny.tokenizer())
    loader = DataLoader([], collate_fn=default_collate)
    session.wrap_loader(run, loader, training=True)
    through(loader.collate_fn)([{key: torch.tensor(value) for key, value in sample.items()}])
    assert not tiny.warned_of(session.report)
    return session.report.sample


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"labels": [-100, -100, 7, 8, 1]}, "w5 w6« w7 w8 </s>»"),
        ({"labels": [-100, 7, 8, 1, -100]}, "w5 w6« w7 w8 </s>»"),
        ({"labels": IDS}, "w5« w6 w7 w8 </s>»"),
        ({"labels": [-100, 6, -100, 8, 1]}, "w5« w6» w7« w8 </s>»"),
        ({"labels": [-100] * 3 + [8, 1], "attention_mask": [0, 0, 1, 1, 1]}, "w7« w8 </s>»"),
    ],
    ids=["a prompt", "shifted", "all tokens", "turns", "left padding"],
)
def test_the_marks_are_on_the_tokens_that_are_predicted(fields, text):
    assert shown({"input_ids": IDS, **fields}) == text


def test_a_decoders_labels_are_shown_below_the_input():
    sample = {"input_ids": IDS, "labels": [9, 1, -100]}
    assert shown(sample, tiny.t5()) == "w5 w6 w7 w8 </s>\n«w9 </s>»"


@pytest.mark.parametrize("fields", [{}, {"labels": 1}])
def test_nothing_is_marked_without_labels_for_tokens(fields):
    text = shown({"input_ids": IDS, **fields})
    assert text.startswith("w5 w6 w7 w8 </s>\n")
    assert "«" not in text


def test_an_id_that_the_tokenizer_lacks_is_shown_as_a_number():
    sample = {"input_ids": [5, -200, 7], "labels": [-100, -100, 7]}
    assert shown(sample).replace(" ", "") == "w5<id-200>«w7»"


@pytest.mark.parametrize("turn", [1, 5000])
def test_a_long_sample_is_cut(turn):
    labels = [9 if at // turn % 2 else -100 for at in range(10_000)]
    text = shown({"input_ids": [9] * 10_000, "labels": labels})
    assert "more ..." in text
    assert len(text) < 600


def test_a_character_of_several_tokens_stays_whole():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    prompt, answer = (tokenizer(text).input_ids for text in ("你好吗 ,", "很好 [red]"))
    sample = {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
    assert shown(sample, tokenizer=tokenizer) == "你好吗 ,«很好 [red]»"


def test_it_can_be_turned_off():
    assert not shown({"input_ids": IDS, "labels": IDS}, config={"collate": {"show_sample": False}})


def test_a_pickled_guard_holds_no_tokenizer():
    def copied(guard):
        assert b"w17" not in pickle.dumps(guard)
        return pickle.loads(pickle.dumps(guard))

    assert not shown({"input_ids": IDS, "labels": IDS}, through=copied)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_trainer_prints_a_training_sample_once(workers, capfd):
    data = [{"input_ids": IDS, "labels": [-100, -100, 7, 8, 1]}] * 8
    held_out = [{"input_ids": [9] * 5, "labels": [9] * 5}] * 4
    args = {"max_steps": 2, "dataloader_num_workers": workers, "eval_on_start": True}
    more = {"train_dataset": data, "eval_dataset": held_out, "processing_class": tiny.tokenizer()}
    trainer = tiny.trainer(tiny.llama(), args=args, **more)
    report = fixkit.apply(trainer)
    trainer.train()
    assert json.loads(report.to_json())["sample"] == "w5 w6« w7 w8 </s>»"
    assert capfd.readouterr().err.count("w5 w6« w7 w8 </s>»") == 1
