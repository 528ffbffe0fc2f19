"""Runs a job of the conformance suite in Ludwig, from a saved model and a table of texts."""

import itertools
import tempfile
from unittest import mock

import pandas as pd
import torch
from ludwig.callbacks import Callback
from ludwig.data.batcher.random_access import RandomAccessBatcher

import fixkit
from fixkit.testing import Outcome
from tests.ludwig_plugin import tiny


class Shims(Callback):
    """Notes each loss. Ludwig makes no scaler without a GPU, so this gives it the CPU's."""

    def __init__(self, scaler):
        self.scaler, self.losses = scaler, []

    def on_trainer_train_setup(self, trainer, *args, **kwargs):
        if self.scaler:
            trainer.use_amp, trainer.scaler = True, torch.amp.GradScaler("cpu")
        step = trainer.train_step

        def noting(*args, **kwargs):
            result = step(*args, **kwargs)
            self.losses.append(result[0].item())
            return result

        trainer.train_step = noting


def keeping_every_sample():
    """Ludwig leaves out a last batch of one sample, and the suite's jobs train on all."""
    construct = RandomAccessBatcher.__init__

    def keeping(*args, **kwargs):
        construct(*args, **{**kwargs, "ignore_last": False})

    return mock.patch.object(RandomAccessBatcher, "__init__", keeping)


def table(job):
    texts = []
    for row in job.rows:
        prompt = sum(label == -100 for label in row["labels"])
        parts = row["input_ids"][:prompt], row["input_ids"][prompt:-1]  # Ludwig adds the EOS.
        texts.append([" ".join(job.tokenizer.convert_ids_to_tokens(part)) for part in parts])
    return pd.DataFrame(texts, columns=["question", "answer"])


def microbatches(job):
    """Ludwig counts microbatches where a job counts updates."""
    each = -(-len(job.rows) // job.batch_size)
    per_step = [min(job.accumulate, each - start) for start in range(0, each, job.accumulate)]
    return sum(itertools.islice(itertools.cycle(per_step), job.steps))


def train(job):
    base = tempfile.mkdtemp(dir=".")
    if job.tokenizer.pad_token is not None:
        job.tokenizer.bos_token = "w255"  # Unpatched Ludwig runs only with one. No sample holds it.
    job.model.save_pretrained(base)
    job.tokenizer.save_pretrained(base)
    adam = {"type": "adamw", "eps": job.eps, "weight_decay": 0.0}
    trainer = {
        "train_steps": microbatches(job),
        "batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "learning_rate": job.lr,
        "optimizer": adam if job.optimizer == "adamw" else {"type": "sgd"},
        "gradient_clipping": {"clipglobalnorm": job.clip},
    }
    model, report = tiny.build(tiny.config(base, trainer=trainer), job.config)
    for _ in range(0 if job.config is None else job.applications - 1):
        fixkit.apply(model, job.config)
    shims = Shims(job.scaler)
    model.callbacks.append(shims)
    saving = {"skip_save_progress": False, "output_directory": job.save_to} if job.save_to else {}
    with keeping_every_sample():
        *_, folder = tiny.train(model, table(job), model_resume_path=job.resume_from, **saving)
    return Outcome(shims.losses, tiny.weights(model), report, job.save_to and folder)
