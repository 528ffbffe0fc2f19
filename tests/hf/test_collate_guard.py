"""The guard around the collators of transformers and TRL."""

import contextlib
import copy
import pickle
import random

import datasets
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models
from transformers.trainer_utils import RemoveColumnsCollator
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

import fixkit
from fixkit.adapting import SplitBatch
from fixkit.fixes.collate.own_loss import DECODER_CLASSIFIERS, ENCODER_DECODERS, ENCODERS
from tests.core.collate.rescuing import outcomes, rescuing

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


def guarded(collate_fn, tokenizer=None, model=None, config=None):
    model = model or make_model()
    return rescuing(collate_fn, config, model=model, tokenizer=tokenizer, own_loss=True)


def tiny(family, head, **changes):
    config = tf.AutoConfig.for_model(family)
    small = {"vocab_size": 16, "decoder_vocab_size": 16, "pad_token_id": 0, "eos_token_id": 2}
    small |= {"bos_token_id": 1, "decoder_start_token_id": 1, "num_labels": 12}
    for names, size in [
        ("hidden_size intermediate_size embedding_size hidden_dim d_ff", 16),
        ("encoder_ffn_dim decoder_ffn_dim", 16),
        ("head_dim d_kv", 8),
        ("num_attention_heads num_key_value_heads decoder_attention_heads", 2),
        ("num_hidden_layers decoder_layers num_decoder_layers", 1),
    ]:
        small |= {name: size for name in names.split() if hasattr(config, name)}
    for name, value in {**small, **changes}.items():
        with contextlib.suppress(AttributeError):  # Some are derived from the others.
            setattr(config, name, value)
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:1]
    torch.manual_seed(0)
    return getattr(tf, f"AutoModelFor{head}").from_config(config).eval()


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
    model = tiny("llama", "SequenceClassification")
    batch = guarded(collator, model=model)[0](samples)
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


HEADS = [
    *((family, "CausalLM") for family in ("llama", "gpt2", "mamba")),
    *((family, "Seq2SeqLM") for family in sorted(ENCODER_DECODERS)),
    *((family, "MaskedLM") for family in sorted(ENCODERS)),
    *(
        (family, head)
        for family in sorted(ENCODERS | DECODER_CLASSIFIERS)
        for head in ("TokenClassification", "SequenceClassification")
    ),
]


def samples_for(head, rng):
    samples = []
    for length in rng.sample(range(2, 9), 3):
        ids = rng.choices(range(3, 12), k=length)
        labels = rng.choices(range(3, 12), k=rng.randint(2, 6) if head == "Seq2SeqLM" else length)
        samples.append({"input_ids": ids, "labels": labels[0] if "Sequence" in head else labels})
    return samples


@pytest.mark.parametrize(("family", "head"), HEADS)
def test_padding_gives_the_gradients_of_the_samples_one_at_a_time(family, head):
    if family not in tf.CONFIG_MAPPING:
        pytest.skip("This version of transformers does not have the model.")
    model, samples = tiny(family, head), samples_for(head, random.Random(family))

    def gradient(batches):
        shift = head == "CausalLM"
        counts = [(batch["labels"][..., shift:] != X).sum() for batch in batches]
        loss = sum(model(**batch).loss * n for batch, n in zip(batches, counts, strict=True))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.autograd.grad(loss, trained, allow_unused=True)

    guard, report = guarded(tf.default_data_collator, model=model)
    expected = gradient([tf.default_data_collator([sample]) for sample in samples])
    torch.testing.assert_close(gradient([guard(samples)]), expected, rtol=1e-3, atol=1e-4)
    assert outcomes(report) == {("fixed", "rescued", "collate.pad_ragged")}


class Centred(torch.nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(1, keepdim=True)


def with_a_layer_of_ones_own():
    model = make_model()
    model.model.norm = torch.nn.Sequential(model.model.norm, Centred())
    return model


class Pooling(tf.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"loss": super().forward(input_ids, attention_mask).logits.mean()}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pooling(make_model().config),
        lambda: tiny("bert", "QuestionAnswering"),
        lambda: tiny("convbert", "TokenClassification"),
        lambda: tiny("fnet", "MaskedLM"),
        lambda: tiny("mixtral", "CausalLM", output_router_logits=True),
        lambda: tiny("llama", "SequenceClassification", pad_token_id=None),
        with_a_layer_of_ones_own,
    ],
)
def test_a_model_that_may_read_the_padding_gets_none(make):
    guard, _ = guarded(tf.default_data_collator, model=make())
    assert isinstance(guard(make_samples()), SplitBatch)


def test_packed_samples_get_no_mask_that_would_join_their_texts():
    samples = [
        {"input_ids": [5] * len(at), "labels": [5] * len(at), "position_ids": at}
        for at in ([0, 1, 0, 1], [0, 1, 2])
    ]
    assert isinstance(guarded(tf.default_data_collator)[0](samples), SplitBatch)


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("fill", [None, {"input_ids": 0, "attention_mask": 0, "labels": X}])
def test_tags_by_word_and_ids_by_subword_stop(own_loss, fill):
    samples = [{"input_ids": [5] * t, "labels": [1] * n} for t, n in ((6, 6), (5, 3), (4, 2))]
    model = tiny("bert", "TokenClassification")
    collator = tf.DataCollatorWithPadding(make_tokenizer())
    guard, _ = rescuing(collator, {"collate": {"fill": fill}}, model=model, own_loss=own_loss)
    with pytest.raises(fixkit.FixkitError, match=r"Sample 1 .* 'labels', has 3 values for 5"):
        guard(samples)
    with pytest.raises(fixkit.FixkitError, match=r"Sample 1 .* 'labels', has 3 values for 5"):
        guarded(fixkit.Collator(), model=model)[0](samples)


@pytest.mark.parametrize("own_loss", [False, True])
@pytest.mark.parametrize("mlm", [False, True])
def test_a_collator_that_discards_a_prompt_mask_stops(own_loss, mlm):
    samples = [{"input_ids": [10] * 4 + [11] * n, "labels": [X] * 4 + [11] * n} for n in (2, 3)]
    more = {"mlm_probability": 0.9} if mlm else {"mlm": False}
    collator = tf.DataCollatorForLanguageModeling(make_tokenizer("<pad>"), **more)
    torch.manual_seed(0)
    with pytest.raises(fixkit.FixkitError, match=r"Sample 0 .* 'labels', which the collator disc"):
        rescuing(collator, model=make_model(), own_loss=own_loss)[0](samples)


def test_labels_that_the_model_cannot_take_are_left_under_observe():
    collator = tf.DataCollatorWithPadding(make_tokenizer(), pad_to_multiple_of=4)
    guard, report = guarded(collator, config={"mode": "observe"})
    assert guard(make_samples()[1:])["labels"].shape == (1, 3)
    keys = ("collate.pad_ragged", "collate.check_labels")
    assert outcomes(report) == {("warning", "none", key) for key in keys}


class OwnStep(tf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).logits.mean()


@pytest.mark.parametrize(
    ("kind", "settings", "more", "pads"),
    [
        (tf.Trainer, {}, {}, True),
        (tf.Seq2SeqTrainer, {}, {}, True),
        (tf.Seq2SeqTrainer, {"predict_with_generate": True}, {}, False),
        (OwnStep, {}, {}, False),
        (tf.Trainer, {"label_smoothing_factor": 0.1}, {}, False),
        (tf.Trainer, {}, {"compute_loss_func": print}, False),
    ],
)
def test_only_a_trainer_of_the_models_own_loss_pads(tmp_path, kind, settings, more, pads):
    args = tf.Seq2SeqTrainingArguments(tmp_path, report_to=[], use_cpu=True, **settings)
    trainer = kind(make_model(), args, train_dataset=make_samples(), **more)
    report = fixkit.apply(trainer, {"report": False})
    with contextlib.suppress(fixkit.FixkitError):
        next(iter(trainer.get_train_dataloader()))
    assert (("fixed", "rescued", "collate.pad_ragged") in outcomes(report)) == pads


@pytest.mark.parametrize("more", [{}, {"completion_mask": [1, 1]}])
def test_a_callback_can_set_an_attribute_of_the_collator(tmp_path, more):
    data = datasets.Dataset.from_list([{"input_ids": [5, 6], "labels": [5, 6], **more}])
    collator = tf.DataCollatorForSeq2Seq(make_tokenizer())
    args = tf.TrainingArguments(tmp_path, report_to=[], use_cpu=True)
    trainer = tf.Trainer(make_model(), args, collator, data)
    fixkit.apply(trainer, {"report": False})
    loader = trainer.get_train_dataloader()
    loader.collate_fn.pad_to_multiple_of = 4
    assert next(iter(loader))["input_ids"].shape == (1, 4)
