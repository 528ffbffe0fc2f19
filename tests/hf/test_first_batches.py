"""Ids and labels that do not fit the model are named, and those that do get no warning."""

import contextlib

import datasets
import peft
import pytest
import torch
import transformers

import fixkit
from tests.hf import tiny

X, PAD, EOS = -100, 0, 1
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
BERT = {**SIZES, "num_attention_heads": 2, "vocab_size": tiny.VOCAB, "max_position_embeddings": 16}


def text(index, length=None, eos=True):
    return [2 + (7 * index + i) % 60 for i in range(length or 6 + index % 5)] + [EOS] * eos


def rows(row, count=16):
    return [row(index) for index in range(count)]


def copied(ids):
    return {"input_ids": ids, "labels": ids}


def shifted(index):
    return {"input_ids": text(index, 10)[:-1], "labels": text(index, 10)[1:]}


def padded(index, label=None, left=False):
    ids = text(index)
    rest = 32 - len(ids)
    tail = {"input_ids": PAD, "attention_mask": 0, "labels": PAD if label is None else label}
    own = {**copied(ids), "attention_mask": [1] * len(ids)}
    return {k: [tail[k]] * rest + v if left else v + [tail[k]] * rest for k, v in own.items()}


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": tiny.VOCAB}
    config = transformers.GPT2Config(**sizes, bos_token_id=EOS, eos_token_id=EOS)
    return transformers.GPT2LMHeadModel(config)


def bart_decoder():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    config = transformers.BartConfig(**sizes, d_model=16, vocab_size=tiny.VOCAB, pad_token_id=PAD)
    return transformers.BartForCausalLM(config)


def bert(kind, **more):
    return lambda: kind(transformers.BertConfig(**BERT, **more))


def causal_collator():
    return transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)


def keeping_collator():
    return transformers.DataCollatorForSeq2Seq(tiny.tokenizer())


def trainer_of(model, data, collator=None, cls=transformers.Trainer, **args):
    collate = collator() if collator else transformers.default_data_collator
    more = {"train_dataset": data, "data_collator": collate, "processing_class": tiny.tokenizer()}
    torch.manual_seed(0)
    return tiny.trainer(model(), cls, {"max_steps": 3, **args}, **more)


def warnings_of(report):
    return [f for f in report.findings if (f.fix, f.status) == ("collate", "warning")]


def topics(trainer, config=None, raises=None):
    report = fixkit.apply(trainer, {"report": False, **(config or {})})
    with pytest.raises(raises) if raises else contextlib.nullcontext():
        trainer.train()
    return {finding.topic for finding in warnings_of(report)}


def prompted(index):
    return {"input_ids": text(index, 10), "labels": [X] * 5 + text(index, 10)[5:]}


def answer_alone(index):
    return {"input_ids": text(index, 10), "labels": text(index + 3, 5) + [X] * 5}


SILENT = {
    "shifted": ("labels shifted twice", tiny.llama, shifted, None),
    "answer alone": ("misaligned labels", tiny.llama, answer_alone, None),
    "other side": (
        "misaligned labels",
        tiny.llama,
        lambda i: {**padded(i, X, left=True), "labels": padded(i, X)["labels"]},
        None,
    ),
    "padding": ("padding is trained", tiny.llama, padded, None),
    "left padding": ("padding is trained", tiny.llama, lambda i: padded(i, left=True), None),
    "no mask": ("padding is trained", tiny.llama, lambda i: copied(padded(i)["labels"]), None),
    "seq2seq padding": ("padding is trained", tiny.t5, padded, None),
    "discarded": ("labels are discarded", tiny.llama, prompted, causal_collator),
    "discarded answer": (
        "labels are discarded",
        tiny.llama,
        lambda i: {"input_ids": text(i, 8), "labels": text(i + 3, 8)},
        causal_collator,
    ),
    "no eos": ("no eos", tiny.llama, lambda i: {"input_ids": text(i, eos=False)}, causal_collator),
    "no eos before the padding": (
        "no eos",
        tiny.llama,
        lambda i: {"input_ids": text(i, 6, eos=False) + [PAD] * 9},
        causal_collator,
    ),
    "seq2seq eos": ("no eos", tiny.t5, lambda i: copied(text(i, eos=False)), keeping_collator),
}


@pytest.mark.parametrize("case", SILENT)
def test_a_run_that_trains_the_wrong_thing_is_named_and_not_changed(case):
    topic, model, row, collator = SILENT[case]
    plain = trainer_of(model, rows(row), collator)
    plain.train()  # Without fixkit, nothing says that it is wrong.
    checked = trainer_of(model, rows(row), collator)
    assert topics(checked, {"mode": "observe", "loss": False}) == {topic}
    torch.testing.assert_close(checked.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    off = {"collate": {"expect_eos" if topic == "no eos" else "check_labels": False}}
    assert topics(trainer_of(model, rows(row), collator, max_steps=2), off) == set()


def test_shifted_labels_teach_the_token_after_the_next():
    trainer = trainer_of(tiny.llama, rows(shifted, 4), max_steps=30, learning_rate=3e-2)
    trainer.train()
    ids = torch.tensor([shifted(0)["input_ids"]])
    assert torch.equal(trainer.model(ids).logits.argmax(-1)[:, :-2], ids[:, 2:])


classifier = bert(transformers.BertForSequenceClassification, num_labels=3)
tagger = bert(transformers.BertForTokenClassification, num_labels=3)
FATAL = {
    "missing": ("missing labels", tiny.llama, lambda i: {"input_ids": text(i, 8)}),
    "no class": ("missing labels", classifier, lambda i: {"input_ids": text(i, 8), "kind": 1}),
    "short": ("misaligned labels", tiny.llama, lambda i: {**prompted(i), "labels": text(i, 4)}),
    "tags by word": ("misaligned labels", tagger, lambda i: {**prompted(i), "labels": [1] * 4}),
    "id": (
        "id outside the vocabulary",
        tiny.llama,
        lambda i: {**prompted(i), "input_ids": [70] * 11},
    ),
    "masked ids": (
        "id outside the vocabulary",
        tiny.llama,
        lambda i: copied(prompted(i)["labels"]),
    ),
    "ignore index": ("label outside the vocabulary", tiny.llama, lambda i: padded(i, -1)),
    "class": ("label outside the vocabulary", classifier, lambda i: {**prompted(i), "labels": 3}),
    "long": ("too long", gpt2, lambda i: copied(text(i, 20))),
}


@pytest.mark.parametrize("case", FATAL)
def test_the_cause_of_an_error_is_named(case):
    topic, model, row = FATAL[case]
    with pytest.raises((IndexError, ValueError, RuntimeError)) as plain:
        trainer_of(model, rows(row)).train()
    assert topic in topics(trainer_of(model, rows(row)), raises=plain.type)


@pytest.mark.parametrize(
    ("model", "row"),
    [
        *(FATAL[case][1:] for case in ("class", "short", "id")),
        (tiny.llama, lambda i: {**prompted(i), "labels": 1}),
        (tagger, lambda i: {**prompted(i), "labels": 1}),
    ],
)
def test_an_error_gets_one_note(model, row):
    trainer = trainer_of(model, rows(row))
    fixkit.apply(trainer, {"report": False})
    with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
        trainer.train()
    assert len(caught.value.__notes__) == 1


def long_at_the_end():
    return [*rows(lambda i: copied(text(i)), 11), copied(text(0, 20))]


@pytest.mark.parametrize("stored", [list, datasets.Dataset.from_list])
def test_a_long_sample_that_comes_late_is_named_at_the_start(stored):
    trainer = trainer_of(gpt2, stored(long_at_the_end()), per_device_train_batch_size=1)
    report = fixkit.apply(trainer, {"report": False})
    trainer.get_train_dataloader()
    [found] = warnings_of(report)
    assert found.topic == "too long"
    assert "Sample 11" in found.seen


@pytest.mark.parametrize(
    ("last", "topic"),
    [(text(0, 20), "too long"), ([5, 70, EOS], "id outside the vocabulary")],
)
def test_a_late_sample_of_a_stream_is_named_by_its_error(last, topic):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([*long_at_the_end()[:-1], copied(last)])

    trainer = trainer_of(gpt2, Stream(), per_device_train_batch_size=1, max_steps=12)
    assert topics(trainer, raises=IndexError) == {topic}
    assert trainer.state.global_step == 11


def test_virtual_tokens_that_do_not_fit_are_named_by_their_error():
    def model():
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
        return peft.get_peft_model(gpt2(), config)

    assert topics(trainer_of(model, tiny.rows()), raises=IndexError) == {"too long"}


def truncating():
    return lambda samples: keeping_collator()([copied(s["input_ids"][-16:]) for s in samples])


def masking():
    tokenizer = tiny.tokenizer()
    tokenizer.mask_token = "w63"
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)


def with_a_new_head():
    model = classifier()
    model.classifier, model.num_labels = torch.nn.Linear(16, 5), 5
    return model


def blip2():
    small = {**SIZES, "num_attention_heads": 2}
    config = transformers.Blip2Config(
        vision_config={**small, "image_size": 4, "patch_size": 2},
        qformer_config={**small, "vocab_size": 8},
        text_config={**small, "model_type": "opt", "ffn_dim": 16, "vocab_size": tiny.VOCAB},
        num_query_tokens=1,
        image_token_index=63,
    )
    return transformers.Blip2ForConditionalGeneration(config)


def answer_to_an_image(index):
    ids = [63, *text(index, 10)]
    return {"pixel_values": torch.ones(3, 4, 4), "input_ids": ids, "labels": ids[-4:]}


HEALTHY = {
    "a new head": (with_a_new_head, lambda i: {"input_ids": text(i, 8), "label": i % 5}, None),
    "prompts": (tiny.llama, prompted, keeping_collator),
    "masked padding": (tiny.llama, lambda i: padded(i, X, left=True), None),
    "shifted labels that are replaced": (
        tiny.llama,
        lambda i: {"input_ids": text(i, 9, eos=False), "labels": text(i, 10, eos=False)[1:]},
        causal_collator,
    ),
    "packed text": (tiny.llama, lambda i: copied(text(i, 12, eos=False)), causal_collator),
    "pieces of a document": (tiny.llama, lambda i: copied(text(i, eos=i == 9)), keeping_collator),
    "past the rotary length": (lambda: tiny.llama(max_position_embeddings=4), prompted, None),
    "a collator that truncates": (gpt2, lambda i: copied(text(i, 20)), truncating),
    "a model that does not shift": (bart_decoder, shifted, None),
    "seq2seq": (tiny.t5, lambda i: {"input_ids": text(i), "labels": text(i + 1)}, keeping_collator),
    "masked LM": (tiny.bert, lambda i: {"input_ids": text(i, eos=False)}, masking),
    "classes": (classifier, lambda i: {"input_ids": text(i, 8, eos=False), "label": i % 3}, None),
    "tags of 0": (tagger, lambda i: {"input_ids": text(i, 8), "labels": [1] + [0] * 8}, None),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_gets_no_warning(case):
    model, row, collator = HEALTHY[case]
    assert topics(trainer_of(model, rows(row), collator)) == set()


def test_a_model_that_takes_labels_for_its_last_tokens_gets_no_warning():
    assert (
        topics(trainer_of(blip2, rows(answer_to_an_image), per_device_train_batch_size=1)) == set()
    )


class PassesTheBatch(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss / 2


class TakesShiftedLabels(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(**inputs).logits  # The model's own loss is computed, and not used.
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())


class MasksThePadding(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, X)
        return model(**{**inputs, "labels": labels}).loss


def lora():
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


@pytest.mark.parametrize(
    ("cls", "model", "row", "expected"),
    [
        (PassesTheBatch, tiny.llama, shifted, {"labels shifted twice"}),
        (PassesTheBatch, lora, padded, {"padding is trained"}),
        (PassesTheBatch, tiny.llama, prompted, set()),
        (TakesShiftedLabels, tiny.llama, shifted, set()),
        (MasksThePadding, tiny.llama, padded, set()),
    ],
)
@pytest.mark.parametrize("loss", [{}, {"chunk_tokens": 8}])
def test_a_step_of_your_own_is_judged_by_the_loss_that_it_trains(cls, model, row, expected, loss):
    trainer = trainer_of(model, rows(row), cls=cls)
    assert topics(trainer, {"loss": loss}) == expected
    assert not trainer.model._forward_hooks


def test_a_step_that_uses_a_loss_that_is_none_is_told_of_the_labels():
    trainer = trainer_of(tiny.llama, rows(lambda i: {"input_ids": text(i, 8)}), cls=PassesTheBatch)
    assert topics(trainer, raises=TypeError) == {"missing labels"}
