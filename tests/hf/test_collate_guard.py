"""The guard around the collators of transformers and TRL."""

import copy
import pickle

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models
from transformers.trainer_utils import RemoveColumnsCollator
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

import fixkit
from tests.core.collate.helpers import through_loader

X = -100


def make_tokenizer(pad="</s>", side="right"):
    words = ["<pad>", "<mask>", "</s>", "<unk>", *"abcdefghijkl"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        mask_token="<mask>",
        pad_token=pad,
        padding_side=side,
    )


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))


def guarded(collate_fn, tokenizer=None, model=None):
    session = fixkit.Session({})
    run = session.describe(model or make_model(), tokenizer=tokenizer)
    return through_loader(session, run, collate_fn), session.report


def statuses(report):
    return [finding.status for finding in report.findings]


def make_samples(labels=True):
    texts = [[5, 6, 7, 8, 2], [9, 10, 2]]
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids)} | ({"labels": ids} if labels else {})
        for ids in texts
    ]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("pruned", [False, True])
def test_the_real_eos_is_restored(side, pruned):
    collator = tf.DataCollatorForLanguageModeling(make_tokenizer(side=side), mlm=False)
    if pruned:
        collator = RemoveColumnsCollator(collator, ["input_ids", "attention_mask"])
    unpatched = collator(make_samples(labels=False))
    assert 2 not in unpatched["labels"]
    guard, report = guarded(collator)
    batch = pickle.loads(pickle.dumps(guard))(make_samples(labels=False))
    assert type(batch) is type(unpatched)
    assert torch.equal(
        batch["labels"], unpatched["input_ids"].where(unpatched["attention_mask"] == 1, X)
    )
    guard(make_samples(labels=False))
    assert statuses(report) == ["fixed"]


def test_the_model_learns_to_stop():
    def chance_of_stopping(collator):
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            model(**collator(make_samples(labels=False))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(torch.tensor([[9, 10]])).logits[0, -1].softmax(-1)[2]

    collator = tf.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
    assert chance_of_stopping(collator) < 0.1
    assert chance_of_stopping(guarded(collator)[0]) > 0.9


@pytest.mark.parametrize(
    "make",
    [
        lambda tokenizer: tf.default_data_collator,
        tf.DataCollatorWithPadding,
        lambda tokenizer: tf.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=8),
        lambda tokenizer: tf.DataCollatorWithPadding(tokenizer, "max_length", 9),
        lambda tokenizer: tf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        lambda tokenizer: RemoveColumnsCollator(tf.default_data_collator, list(make_samples()[0])),
    ],
)
@pytest.mark.parametrize("pad", ["</s>", "<pad>"])
def test_inputs_padded_and_labels_not(make, pad):
    tokenizer, model = make_tokenizer(pad), make_model()
    collator = make(tokenizer)
    with pytest.raises(ValueError, match=r"expected sequence of length|same length"):
        collator(make_samples())
    guard, report = guarded(collator, tokenizer, model)
    batch = guard(make_samples())
    expected = tf.DataCollatorForSeq2Seq(tokenizer)(make_samples())
    assert set(batch) == set(expected)
    assert torch.equal(batch["labels"][:, :5], expected["labels"])
    torch.testing.assert_close(model(**batch).loss, model(**expected).loss)
    assert set(statuses(report)) == {"fixed"}


@pytest.mark.parametrize("side", ["right", "left"])
def test_labels_of_one_length_under_wider_inputs(side):
    collator = tf.DataCollatorWithPadding(make_tokenizer(side=side), pad_to_multiple_of=4)
    unpatched = collator(make_samples()[1:])
    assert unpatched["labels"].shape != unpatched["input_ids"].shape
    batch = guarded(collator)[0](make_samples()[1:])
    assert batch["labels"].tolist() == [[9, 10, 2, X]]
    assert batch["input_ids"].tolist() == [[9, 10, 2, 2]]


def test_class_labels_beside_token_labels():
    samples = [
        {**sample, "tags": sample["input_ids"], "label": 1} for sample in make_samples(labels=False)
    ]
    collator = tf.DataCollatorWithPadding(make_tokenizer())
    with pytest.raises(ValueError, match="same length"):
        collator(copy.deepcopy(samples))
    batch = guarded(collator)[0](samples)
    assert batch["labels"].tolist() == [1, 1]
    assert batch["tags"][1].tolist() == [9, 10, 2, X, X]


def test_a_decoders_labels_are_padded_on_their_own():
    model = tf.T5ForConditionalGeneration(
        tf.T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=1, eos_token_id=2)
    )
    samples = [{"input_ids": [5], "labels": [6, 7, 2]}, {"input_ids": [5, 6], "labels": [2]}]
    batch = guarded(tf.DataCollatorWithPadding(make_tokenizer("<pad>")), model=model)[0](samples)
    assert batch["input_ids"].tolist() == [[5, 0], [5, 6]]
    assert batch["labels"].tolist() == [[6, 7, 2], [2, X, X]]


def test_a_pruned_column_does_not_matter():
    samples = [
        {**sample, "notes": notes}
        for sample, notes in zip(make_samples(), ([1, "a"], []), strict=True)
    ]
    guard, report = guarded(
        RemoveColumnsCollator(tf.default_data_collator, list(make_samples()[0]))
    )
    assert guard(samples)["labels"][1].tolist() == [9, 10, 2, X, X]
    assert statuses(report) == ["fixed"]


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (tf.DataCollatorForSeq2Seq, True),
        (tf.DataCollatorWithPadding, False),
        (
            lambda tokenizer: tf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
            False,
        ),
        (lambda tokenizer: tf.DataCollatorWithFlattening(), True),
        (lambda tokenizer: TrlCollator(2), True),
        (lambda tokenizer: TrlCollator(2, padding_free=True), False),
        (fixkit.Collator, True),
    ],
)
def test_a_collator_that_is_right_is_left_alone(make, labels):
    collator = make(make_tokenizer())
    guard, report = guarded(collator, make_tokenizer())
    for seed in range(10):
        torch.manual_seed(seed)
        unpatched, state = collator(make_samples(labels)), torch.get_rng_state()
        torch.manual_seed(seed)
        torch.testing.assert_close(dict(guard(make_samples(labels))), dict(unpatched))
        assert torch.equal(state, torch.get_rng_state())
    assert statuses(report) == ["not_needed"]


def test_a_missing_pad_token_is_the_collators_own_error():
    guard, _ = guarded(tf.DataCollatorWithPadding(make_tokenizer(pad=None)))
    with pytest.raises(ValueError, match="does not have a padding token"):
        guard(make_samples())
