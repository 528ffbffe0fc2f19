"""With fixkit on and its loss chunked, a run that worked gives what it gave."""

import gc
import pickle
import re
import sys
import weakref

import numpy
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

import fixkit
from tests.hf import tiny
from tests.processes import run

FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health", "checkpoint")


def both(build, config=tiny.CHUNKED):
    """Train without and with fixkit, check that the runs agree, and return them and the report."""
    trainers = []
    for fixed in (False, True):
        trainers.append(build())
        report = fixkit.apply(trainers[-1], config) if fixed else None
        trainers[-1].train()
    tiny.assert_same_run(*map(tiny.outcome, reversed(trainers)))
    return *trainers, report


def test_with_nothing_to_fix_the_run_is_bit_identical():
    def build():
        return tiny.trainer(tiny.llama(), args={"max_steps": 20}, processing_class=tiny.tokenizer())

    unpatched, fixed, report = both(build, config=None)
    assert_close(tiny.outcome(fixed), tiny.outcome(unpatched), rtol=0, atol=0)
    assert tiny.statuses(report) == {fix: {"not_needed"} for fix in FIXES}


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:]
        logits = model(**inputs).logits[:, :-1]
        return F.cross_entropy(logits.transpose(1, 2), labels) + 1e-3 * logits.logsumexp(-1).mean()


class Distilling(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = tiny.llama(seed=1, hidden_size=32).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        with torch.no_grad():
            probs = self.teacher(**inputs).logits.softmax(-1)
        return output.loss + F.kl_div(output.logits.log_softmax(-1), probs, reduction="batchmean")


def lora(**options):
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(task_type="CAUSAL_LM", **options))


RUNS = {
    "twenty steps": lambda: tiny.trainer(tiny.llama(), args={"max_steps": 20}),
    "tied": lambda: tiny.trainer(tiny.llama(tie_word_embeddings=True)),
    "accumulation with a short last update": lambda: tiny.trainer(
        tiny.llama(), args={"gradient_accumulation_steps": 5}
    ),
    "checkpointing": lambda: tiny.trainer(tiny.llama(), args={"gradient_checkpointing": True}),
    "label smoothing": lambda: tiny.trainer(tiny.llama(), args={"label_smoothing_factor": 0.1}),
    "loader workers": lambda: tiny.trainer(tiny.llama(), args={"dataloader_num_workers": 1}),
    "model_init": lambda: tiny.trainer(None, model_init=lambda: tiny.llama()),
    "own loss": lambda: tiny.trainer(tiny.llama(), OwnLoss),
    "teacher on the trainer": lambda: tiny.trainer(tiny.llama(), Distilling),
    "masked LM": lambda: tiny.trainer(tiny.bert()),
    "encoder-decoder": lambda: tiny.trainer(tiny.t5()),
    "LoRA": lambda: tiny.trainer(lora(target_modules=["q_proj"])),
    "LoRA on the head": lambda: tiny.trainer(lora(target_modules=["q_proj", "lm_head"])),
    "LoRA with a saved head": lambda: tiny.trainer(
        lora(target_modules=["q_proj"], modules_to_save=["lm_head"])
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_chunked_run_equals_the_unpatched_run(name):
    report = both(RUNS[name])[2]
    assert tiny.statuses(report) == {**{fix: {"not_needed"} for fix in FIXES}, "loss": {"fixed"}}
    heads = [finding for finding in report.findings if finding.fix == "loss"]
    assert all(re.search(r"\b8\b", head.message) for head in heads)  # Chunks of 8 have run.
    assert any("teacher" in head.topic for head in heads) == ("teacher" in name)


def accuracy(prediction):
    guesses = prediction.predictions
    guesses = guesses.argmax(-1) if guesses.ndim == 3 else guesses
    return {"accuracy": (guesses[:, :-1] == prediction.label_ids[:, 1:]).mean()}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compute_metrics": accuracy},
        {
            "compute_metrics": accuracy,
            "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        },
    ],
    ids=["loss only", "metrics", "metrics on the argmax"],
)
def test_evaluation_gives_the_unpatched_results(options):
    def build():
        during = {"eval_strategy": "steps", "eval_steps": 3}
        return tiny.trainer(tiny.llama(), args=during, eval_dataset=tiny.rows(10), **options)

    *trainers, report = both(build)
    results = [trainer.evaluate() for trainer in trainers]
    for key in {"eval_loss", "eval_accuracy"} & set(results[0]):
        assert results[1][key] == pytest.approx(results[0][key], rel=1e-5)
    assert tiny.statuses(report)["loss"] == {"fixed"}


def test_predict_and_generate_give_the_unpatched_results():
    trainers = both(RUNS["tied"])[:2]
    unpatched, fixed = (trainer.predict(tiny.rows(10)).predictions for trainer in trainers)
    assert type(fixed) is numpy.ndarray
    assert_close(fixed, unpatched)
    prompt = torch.tensor([row["input_ids"][:-1] for row in tiny.rows(12)])
    for beams in (1, 2):
        unpatched, fixed = (
            t.model.generate(prompt, max_new_tokens=5, num_beams=beams) for t in trainers
        )
        assert torch.equal(fixed, unpatched)


def test_seq2seq_trainer_predicts_by_generating():
    def build():
        settings = tiny.settings(predict_with_generate=True, generation_max_length=6)
        model, tokenizer = tiny.t5(), tiny.tokenizer()
        return transformers.Seq2SeqTrainer(
            model,
            transformers.Seq2SeqTrainingArguments(**settings),
            transformers.DataCollatorForSeq2Seq(tokenizer, model),
            tiny.rows(ragged=True),
            processing_class=tokenizer,
        )

    *trainers, report = both(build)
    unpatched, fixed = (trainer.predict(tiny.rows(10, ragged=True)) for trainer in trainers)
    assert_close(fixed.predictions, unpatched.predictions)
    assert fixed.metrics["test_loss"] == pytest.approx(unpatched.metrics["test_loss"], rel=1e-5)
    assert tiny.statuses(report)["loss"] == {"fixed"}


def test_applying_twice_and_to_the_model_first_equals_applying_once():
    once = tiny.trainer(tiny.llama())
    fixkit.apply(once, tiny.CHUNKED)
    once.train()

    model = tiny.llama()
    report = fixkit.apply(model, tiny.CHUNKED)
    twice = tiny.trainer(model)
    assert fixkit.apply(twice) is fixkit.apply(twice) is report
    twice.train()
    assert_close(tiny.outcome(twice), tiny.outcome(once), rtol=0, atol=0)
    assert len(twice.callback_handler.callbacks) == len(once.callback_handler.callbacks)
    assert type(tiny.trainer(tiny.llama())) is transformers.Trainer


def test_a_dropped_trainer_frees_its_model_at_once():
    def train():
        trainer = tiny.trainer(tiny.llama())
        fixkit.apply(trainer, tiny.CHUNKED)
        trainer.train()
        return weakref.ref(trainer), weakref.ref(trainer.model.lm_head.weight)

    train()  # First uses import modules, which keeps frames alive.
    gc.disable()
    try:
        assert [reference() for reference in train()] == [None, None]
    finally:
        gc.enable()


def test_a_pickled_trainer_still_has_the_fixes():
    trainer = tiny.trainer(tiny.llama(), train_dataset=tiny.rows(ragged=True))
    fixkit.apply(trainer, tiny.CHUNKED)
    restored = pickle.loads(pickle.dumps(trainer))
    restored.train()
    assert restored.state.global_step == 6


RESUME_WITHOUT_FIXKIT = """
import sys, torch
sys.modules["fixkit"] = sys.modules["fixkit_hf"] = None
from tests.hf import tiny
trainer = tiny.trainer(tiny.llama(seed=9), args={"max_steps": 20})
trainer.train("fixed/checkpoint-10")
torch.load("fixed/checkpoint-10/training_args.bin", weights_only=False)
torch.save(tiny.outcome(trainer), "resumed.pt")
"""


@pytest.mark.slow
def test_checkpoints_resume_with_and_without_fixkit(tmp_path):
    folders = iter(["unpatched", "fixed"])
    saving = {"max_steps": 20, "save_strategy": "steps", "save_steps": 10}
    unpatched, *_ = both(
        lambda: tiny.trainer(tiny.llama(), args={**saving, "output_dir": next(folders)})
    )
    files = [path for path in (tmp_path / "fixed").rglob("*") if path.is_file()]
    assert files
    assert not [
        path for path in files if b"fixkit" in path.read_bytes().replace(bytes(tmp_path), b"")
    ]

    run(sys.executable, "-c", RESUME_WITHOUT_FIXKIT)
    tiny.assert_same_run(torch.load("resumed.pt"), tiny.outcome(unpatched))
    resumed = tiny.trainer(tiny.llama(seed=9), args={"max_steps": 20})
    fixkit.apply(resumed, tiny.CHUNKED)
    resumed.train("unpatched/checkpoint-10")
    tiny.assert_same_run(tiny.outcome(resumed), tiny.outcome(unpatched))
