"""Scripts that pad in preprocessing, with a tokenizer that has no pad token."""

import copy
import pickle
import sys

import datasets
import pytest
import torch
import transformers
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

import fixkit
from fixkit.fixes.tokenizer import early_pad, plugin
from fixkit.fixes.tokenizer.missing_pad import PADDING_METHOD
from tests.hf import tiny
from tests.processes import FIXKIT, run

TEXTS = [" ".join(f"w{2 + i + j}" for j in range(2 + i % 5)) + " </s>" for i in range(16)]
EOS = 1


@pytest.fixture
def enable(monkeypatch):
    """Patch the tokenizers as fixkit run does, for one test."""
    base = PreTrainedTokenizerBase
    monkeypatch.setattr(base, PADDING_METHOD, getattr(base, PADDING_METHOD))
    monkeypatch.setattr(early_pad, "_shared", [])
    return lambda: plugin._patch_tokenizers(sys.modules[base.__module__])


def by_position(ids, mask):
    return [i if attended else -100 for i, attended in zip(ids, mask, strict=True)]


def by_id(ids, mask):
    return [-100 if i == EOS else i for i in ids]


def padded(tokenizer, label=None, **options):
    def encode(sample):
        row = dict(tokenizer(sample["text"], padding="max_length", max_length=10))
        return {**row, "labels": label(row["input_ids"], row["attention_mask"])} if label else row

    table = datasets.Dataset.from_dict({"text": TEXTS})
    return table.map(encode, remove_columns="text", **options)


def trained(data, config=tiny.CHUNKED, model=None, **more):
    trainer = tiny.trainer(model or tiny.llama(), args={"max_steps": 3}, train_dataset=data, **more)
    report = config and fixkit.apply(trainer, config)
    trainer.train()
    return tiny.outcome(trainer), report


def rescues(report):
    return [f for f in report.findings if (f.fix, f.effect) == ("tokenizer", "rescued")]


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("labels_by", ["collator", "script"])
def test_it_trains_as_with_a_pad_token_of_its_own(labels_by, workers, enable):
    tokenizer = tiny.tokenizer(pad=False)
    with pytest.raises(ValueError, match="padding token"):
        padded(tokenizer)
    right, _ = trained(padded(tiny.tokenizer(), by_position), None)
    enable()
    if labels_by == "collator":
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        fixed, report = trained(padded(tokenizer, num_proc=workers), data_collator=collator)
    else:  # The trainer never sees the tokenizer.
        fixed, report = trained(padded(tokenizer, by_position, num_proc=workers))
    tiny.assert_same_run(fixed, right)
    assert rescues(report)
    assert not tiny.warned_of(report)


def test_a_collator_pads_with_the_token_of_data_from_a_cache():
    tokenizer, earlier = tiny.tokenizer(pad=False), tiny.tokenizer(pad=False)
    for each in (tokenizer, earlier):
        each.add_special_tokens({"additional_special_tokens": ["w0"]})
    earlier.pad_token = earlier.eos_token  # The model's config names the other token.
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    fixed, _ = trained(padded(earlier), data_collator=collator)
    tiny.assert_same_run(fixed, trained(padded(tiny.tokenizer(), by_position), None)[0])


@pytest.mark.parametrize(
    ("label", "columns", "cause"),
    [
        (lambda ids, mask: ids, [], "include that padding"),
        (lambda ids, mask: ids, ["attention_mask"], "include that padding"),
        (by_id, [], "also EOS"),
    ],
)
def test_labels_that_would_train_wrongly_stop_the_run(label, columns, cause, enable):
    enable()
    data, model = padded(tiny.tokenizer(pad=False), label).remove_columns(columns), tiny.llama()
    with pytest.raises(fixkit.FixkitError, match=cause):
        trained(data, model=model)
    torch.testing.assert_close(model.state_dict(), tiny.llama().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("own", [None, 0])
def test_a_classifier_gets_the_pad_id_unless_it_has_another(own, enable):
    def classifier(pad):
        return transformers.LlamaForSequenceClassification(tiny.llama(pad_token_id=pad).config)

    enable()
    tokenizer = tiny.tokenizer(pad=False)
    data = padded(tokenizer).add_column("labels", [0, 1] * 8)
    model = classifier(own)
    if own is None:
        trained(data, model=model, processing_class=tokenizer)
        assert model.config.pad_token_id == EOS
    else:
        with pytest.raises(fixkit.FixkitError, match="classifier"):
            trained(data, model=model)


def test_a_token_that_may_have_no_embedding_is_not_chosen(enable):
    enable()
    tokenizer = tiny.tokenizer(pad=False)
    tokenizer.add_tokens(["<pad>"], special_tokens=True)
    assert max(map(max, padded(tokenizer)["input_ids"])) < tiny.VOCAB


def test_a_new_pad_token_is_added_if_the_config_asks(enable, tmp_path):
    (tmp_path / "fixkit.yaml").write_text("{tokenizer: {add_pad_token: true}, report: false}")
    enable()
    tokenizer = tiny.tokenizer(pad=False)
    data = padded(tokenizer, lambda ids, mask: [-100 if i == tiny.VOCAB else i for i in ids])
    (*_, weights), _ = trained(data, fixkit.load_config(), processing_class=tokenizer)
    assert len(weights["lm_head.weight"]) == len(tokenizer) == tiny.VOCAB + 1


@pytest.mark.parametrize(
    "config", ["mode: observe", "tokenizer: false", "tokenizer: {fill_special_tokens: false}"]
)
def test_the_error_goes_on_if_the_config_says_so(config, enable, tmp_path):
    (tmp_path / "fixkit.yaml").write_text(config)
    enable()
    tokenizer = tiny.tokenizer(pad=False)
    with pytest.raises(ValueError, match="padding token"):
        padded(tokenizer)
    assert tokenizer.pad_token is None


def test_a_script_that_needs_none_gets_none(enable):
    enable()
    tokenizer = tiny.tokenizer(pad=False)
    tokenizer(TEXTS)
    with pytest.raises(ValueError, match="not a valid"):
        tokenizer(TEXTS, padding="sideways")
    stack = transformers.default_data_collator
    _, report = trained(tiny.rows(), processing_class=tokenizer, data_collator=stack)
    assert tokenizer.pad_token is None
    assert not rescues(report)
    assert b"fixkit" not in pickle.dumps(copy.deepcopy(tokenizer))


@pytest.mark.slow
def test_fixkit_run_says_so_without_a_trainer():
    code = "from tests.hf import tiny; print(tiny.tokenizer(False)(['w2', 'w2 w3'], padding=True))"
    result = run(*FIXKIT, "run", sys.executable, "-c", code)
    assert "[[2, 1], [2, 3]]" in result.stdout
    assert "no pad token" in result.stderr
