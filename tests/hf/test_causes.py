"""Errors that fine-tuners report: each is raised without fixkit, and gains its cause with it."""

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers

import fixkit
from fixkit.fixes.health import uncaught
from tests.hf import tiny

EVALUATES = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 2}
# Only the cause is under test, and the collate fix would stop some of these runs before the error.
CONFIG = {"report": False, "collate": False}


def cause_of(make, call="train", *args):
    """Return the notes of the error, which must be the one that the trainer raises alone."""
    with pytest.raises(Exception, match=r".") as alone:
        getattr(make(), call)(*args)
    report = fixkit.apply(trainer := make(), CONFIG)
    with pytest.raises(alone.type) as caught:
        getattr(trainer, call)(*args)
    assert str(caught.value).startswith(str(alone.value))
    notes = [note for note in getattr(caught.value, "__notes__", ()) if note.startswith("fixkit")]
    assert {*notes} <= {f"fixkit: {finding.message}" for finding in report.findings}
    return " ".join(notes)


def classifier(classes=3, **config):
    config = tiny.llama(num_labels=classes, **config).config
    return transformers.LlamaForSequenceClassification(config)


def samples(**columns):
    ids = [row["input_ids"] for row in tiny.rows(8)]
    return [
        {"input_ids": row, **{k: f(i) for k, f in columns.items()}} for i, row in enumerate(ids)
    ]


class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = tiny.llama()

    def forward(self, **inputs):
        return self.lm(**inputs)


@pytest.mark.parametrize(
    ("model", "data", "cause"),
    [
        (tiny.llama, samples(), "DataCollatorForLanguageModeling(tokenizer, mlm=False)"),
        (lambda: tiny.llama().model, tiny.rows(), "LlamaModel has no head"),
        (classifier, samples(target=lambda i: 1), "removed the columns ['target']. Rename"),
        (classifier, samples(labels=lambda i: i), "from 0 to 7, and the model has 3 classes"),
        (classifier, samples(labels=lambda i: 1.0), "make them int64"),
        (classifier, samples(labels=lambda i: [0, 1, 0]), "one for each class"),
        (classifier, samples(label=lambda i: "spam"), "'label' holds text"),
        (classifier, tiny.rows(), "one for each token"),
        (tiny.llama, samples(labels=lambda i: 1), "load a ForSequenceClassification model"),
        (Wrapper, tiny.rows(), "Wrapper.forward does not name. Name them"),
        (tiny.llama, [{"text": "w2 w3"}] * 8, "Tokenize it first"),
        (lambda: tiny.llama().requires_grad_(False), tiny.rows(), "is frozen"),
    ],
)
def test_a_model_and_data_that_do_not_go_together(model, data, cause):
    data = datasets.Dataset.from_list(data)
    assert cause in cause_of(lambda: tiny.trainer(model(), train_dataset=data))


@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_a_column_that_the_collator_reads_was_removed(kind):
    def make(key):
        data = kind(samples(answer=lambda i: 1))
        return tiny.trainer(tiny.llama(), train_dataset=data, data_collator=lambda s: s[0][key])

    assert "'answer' was read. Set remove_unused_columns=False" in cause_of(lambda: make("answer"))
    assert cause_of(lambda: make("a key that no sample has")) == ""


def test_text_columns_that_were_kept():
    def make():
        collator = transformers.DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
        more = {"train_dataset": samples(text=lambda i: "w2"), "data_collator": collator}
        return tiny.trainer(tiny.llama(), args={"remove_unused_columns": False}, **more)

    assert "got the text columns ['text']" in cause_of(make)


def test_integer_labels_for_a_regression():
    def make():
        data = samples(label=lambda i: i)
        return tiny.trainer(classifier(1), args={"max_steps": 1}, train_dataset=data)

    try:
        make().train()  # Newer releases of torch take them.
    except RuntimeError:
        assert "The model regresses (num_labels=1)" in cause_of(make)


def test_a_compute_loss_that_was_written_for_an_older_release():
    class Old(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return model(**inputs).loss

    assert "Add num_items_in_batch=None" in cause_of(lambda: tiny.trainer(tiny.llama(), Old))


def test_a_key_that_forward_does_not_take():
    class Narrow(Wrapper):
        def forward(self, input_ids, labels):
            return self.lm(input_ids=input_ids, labels=labels)

    args = {"remove_unused_columns": False}
    assert "has 'attention_mask'" in cause_of(lambda: tiny.trainer(Narrow(), args=args))


def test_a_gpus_late_assert_is_explained_from_the_data_set():
    def fail(*_):  # A shim: this is all that CUDA says of a label out of range.
        raise RuntimeError("CUDA error: device-side assert triggered")

    def make(label):
        (model := classifier()).register_forward_pre_hook(fail)
        return tiny.trainer(model, train_dataset=samples(label=label))

    assert "Subtract 1" in cause_of(lambda: make(lambda i: 1 + i % 3))
    assert cause_of(lambda: make(lambda i: i % 3)) == ""


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        (lambda _: {"accuracy": 1}, "calls it 'eval_accuracy'"),
        (lambda _: {"f1": 1}, "compute_metrics does not return it"),
        (None, "has no compute_metrics"),
    ],
)
def test_the_best_metric_is_missing(metrics, cause):
    args = {**EVALUATES, "metric_for_best_model": "acuracy"}
    more = {"eval_dataset": tiny.rows(4), "compute_metrics": metrics}
    assert cause in cause_of(lambda: tiny.trainer(tiny.llama(), args=args, **more))


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda p: p.label_ids, "decode -100"),
        (lambda p: p.predictions, "such as logits"),
        (lambda p: np.zeros(3)[p.label_ids], ""),
    ],
)
def test_what_a_tokenizer_cannot_decode(read, cause):
    def metrics(prediction):
        return {"texts": len(tiny.tokenizer().batch_decode(read(prediction)))}

    def make():
        return tiny.trainer(tiny.llama(), compute_metrics=metrics)

    notes = cause_of(make, "predict", tiny.rows(4))
    assert cause in notes if cause else not notes


def test_predictions_that_are_a_tuple():
    def make():
        return tiny.trainer(tiny.t5(), compute_metrics=lambda p: p.predictions.argmax(-1))

    assert "Take predictions[0]" in cause_of(make, "evaluate", tiny.rows(4))


@pytest.mark.parametrize(
    ("value", "kind"), [(np.ones(3), "ndarray"), ({"spam": {1, 2}}, "dict"), ([1.0, 1.0], None)]
)
def test_a_metric_that_a_checkpoint_cannot_hold(value, kind):
    def make():
        more = {"eval_dataset": tiny.rows(4), "compute_metrics": lambda _: {"recall": value}}
        return tiny.trainer(tiny.llama(), args={**EVALUATES, "save_strategy": "steps"}, **more)

    if kind:
        assert f"the {kind} that was logged as 'eval_recall'" in cause_of(make)
    else:
        report = fixkit.apply(trainer := make(), CONFIG)
        trainer.train()
        assert not [finding for finding in report.findings if finding.status == "warning"]


def test_an_empty_training_set():
    data = datasets.Dataset.from_list(tiny.rows()).filter(lambda _: False)
    assert "is empty" in cause_of(lambda: tiny.trainer(tiny.llama(), train_dataset=data))


def test_resuming_with_other_layers_frozen():
    def make():
        (model := tiny.llama()).lm_head.requires_grad_(False)
        return tiny.trainer(model)

    tiny.trainer(tiny.llama(), args={"max_steps": 1, "save_strategy": "steps"}).train()
    assert "this run trains fewer tensors" in cause_of(make, "train", True)


def lora(rank):
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(r=rank, target_modules=["q_proj"]))


@pytest.mark.parametrize(
    ("load", "cause"),
    [
        (lambda auto: auto.from_pretrained("saved", num_labels=5), "Load with num_labels=3"),
        (lambda auto: auto.from_pretrained("saved", vocab_size=70), "resize_token_embeddings(64)"),
        (lambda _: lora(8).load_state_dict(lora(4).state_dict()), "Build it with r=4"),
    ],
)
def test_a_load_outside_any_trainer(load, cause, monkeypatch):
    monkeypatch.setattr(fixkit.Session, "_newest_report", None)
    classifier().save_pretrained("saved")
    with pytest.raises(RuntimeError, match="mismatch") as caught:
        load(transformers.AutoModelForSequenceClassification)
    uncaught.explain(caught.value)
    assert cause in caught.value.__notes__[0]
