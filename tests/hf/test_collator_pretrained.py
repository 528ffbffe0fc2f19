"""Text through the Collator with five real tokenizers, and the chat example."""

import functools
import json
import random
import re
import runpy
import sys

import pytest
import transformers

from fixkit import Collator, FixkitError, normalize_tokenizer
from tests.hf import chats, tiny
from tests.hf.chats import chat, trained
from tests.processes import ROOT

pytestmark = pytest.mark.slow

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"
DECODERS = ["openai-community/gpt2", "EleutherAI/pythia-70m", SMOL]
WORDS = ["yes", " ", "  ", "\n", "\n\n", "Hello,", " world", "ünï", "😀", "pad", "<b>", "[1]", "\t"]

load = functools.cache(transformers.AutoTokenizer.from_pretrained)


def texts(seed, count):
    rng = random.Random(seed)
    return ["a" + "".join(rng.choices(WORDS, k=rng.randint(0, 9))) for _ in range(count)]


def unpadded(batch, key="input_ids"):
    pairs = zip(batch[key], batch["attention_mask"], strict=True)
    return [values[mask == 1].tolist() for values, mask in pairs]


@pytest.mark.parametrize("name", [*DECODERS, T5, BERT])
def test_text_gets_the_tokenizers_own_ids_and_one_end(name):
    tokenizer = load(name)
    collator, end = Collator(tokenizer), [tokenizer.eos_token_id] * (name in DECODERS)
    for seed in range(10):
        batch = collator(texts(seed, 4))
        assert unpadded(batch) == [tokenizer.encode(text) + end for text in texts(seed, 4)]
        assert (
            "labels" not in batch if name == BERT else unpadded(batch, "labels") == unpadded(batch)
        )


@pytest.mark.parametrize("name", DECODERS)
def test_a_completion_and_its_eos_are_trained(name):
    tokenizer = load(name)
    samples = [{"prompt": f"{text}:", "completion": f" {text}"} for text in texts(0, 20)]
    batch = Collator(tokenizer)(samples)
    for number, sample in enumerate(samples):
        assert trained(tokenizer, batch, number) == [sample["completion"] + tokenizer.eos_token]


def test_an_encoder_decoder_gets_the_completion_as_its_labels():
    tokenizer, sample = load(T5), {"prompt": "translate: one", "completion": "eins"}
    batch = Collator(tokenizer, model=tiny.t5())([sample])
    assert unpadded(batch) == [tokenizer.encode(sample["prompt"])]
    assert batch["labels"].tolist() == [tokenizer.encode(sample["completion"])]


def test_a_tokenizer_that_adds_eos_leaves_one():
    tokenizer = load(T5)
    assert unpadded(Collator(tokenizer)(["one", "one</s>"])) == [tokenizer.encode("one")] * 2


def test_the_default_template_of_a_chat_model():
    tokenizer = load(SMOL)
    for seed in range(20):
        own = [
            text for text in texts(seed, 3) for _ in range(2)
        ]  # Each answer repeats its question.
        batch = Collator(tokenizer)([chat(*own)])
        expected = tokenizer.apply_chat_template(chat(*own), return_dict=True)
        assert unpadded(batch) == [expected["input_ids"]]
        assert trained(tokenizer, batch) == [f"{text}<|im_end|>" for text in own[1::2]]


@pytest.mark.parametrize("name", [*DECODERS[:2], T5, BERT])
def test_a_tokenizer_without_a_template_says_so(name):
    with pytest.raises(FixkitError, match="no chat template"):
        Collator(load(name))([chat("q", "a")])


@pytest.mark.parametrize("name", [*DECODERS, T5, BERT])
def test_normalising_twice_equals_once_and_keeps_ordinary_text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(texts(0, 100))["input_ids"]
    for options in ({}, {"add_pad_token": True}):
        normalize_tokenizer(tokenizer, **options)
        once = dict(tokenizer.special_tokens_map), len(tokenizer)
        assert "fixed" not in [f.status for f in normalize_tokenizer(tokenizer, **options)]
        assert (tokenizer.special_tokens_map, len(tokenizer)) == once
        assert tokenizer(texts(0, 100))["input_ids"] == ids


def test_the_chat_example_learns_to_answer_and_stop(tmp_path, monkeypatch, capsys):
    """The tiny model's EOS is not the token that ends a turn."""
    chats.tokenizer("system").save_pretrained(tmp_path)
    tiny.llama(vocab_size=chats.VOCAB, hidden_size=32).save_pretrained(tmp_path)
    data = tmp_path / "data.jsonl"
    lines = (ROOT / "examples" / "chat_bakery.jsonl").read_text().splitlines()
    samples = [json.loads(line)["messages"] for line in lines]
    for message in (message for sample in samples for message in sample[1::2]):
        message["content"] = "Yes."  # All that it can learn in seconds.
    data.write_text("\n".join(json.dumps({"messages": sample}) for sample in samples))
    options = ["--model", tmp_path, "--data", data, "--learning-rate", "1e-2", "--steps", "40"]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, options)])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / "chat_finetune.py"))
    output = capsys.readouterr()
    before, after = output.out.split("After:")
    assert "(cut off)" in before
    assert after.count("'Yes.' (stopped)") == 3
    assert re.search(r"collate\W+fixed", output.err)
    assert "collate.pack" in output.err
