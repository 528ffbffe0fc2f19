"""Runs a job of the conformance suite in a Trainer that shards, on one of two gloo ranks."""

import contextlib
import datetime
import os

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch import distributed
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import fixkit
from fixkit.testing import Job, Outcome, plain_loop, samples
from tests.hf import tiny


def start_ranks():
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))


def train(job, whole_weights, pretrained=None, **arguments):
    """With ``pretrained``, the model is loaded as a script does it: once the arguments exist."""

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class OwnLoss(InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return job.loss(model, inputs)

    settings = {
        "output_dir": job.save_to or "output",
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "learning_rate": job.lr,
        "optim": "sgd" if job.optimizer == "sgd" else "adamw_torch",
        "save_strategy": "steps" if job.save_to else "no",
        "save_steps": job.steps,
        "fp16": job.scaler,
    }
    with _fresh_accelerate():
        args = transformers.TrainingArguments(**tiny.settings(**settings, **arguments))
        load = transformers.LlamaForCausalLM.from_pretrained
        trainer = (OwnLoss if job.loss else InOrder)(
            model=load(pretrained) if pretrained else job.model,
            args=args,
            train_dataset=job.rows,
            data_collator=job.collate_fn,
            processing_class=job.tokenizer,
        )
        if job.scaler:  # A shim: Accelerate makes a scaler only on an accelerator.
            trainer.accelerator.native_amp = True
            trainer.accelerator.scaler = ShardedGradScaler("cpu", init_scale=128)
        report = None if job.config is None else fixkit.apply(trainer, job.config)
        trainer.train(job.resume_from)
        weights = whole_weights(trainer)
    return Outcome([], weights, report, job.save_to and f"{job.save_to}/checkpoint-{job.steps}")


def saved(name, model):
    """Return a folder of this rank's own, with the model in it."""
    folder = f"{name}-{distributed.get_rank()}"
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
    return folder


def with_weights_and_ragged_samples(config, name):
    """Return a job that needs ``init.weights`` and padding, and the right outcome."""

    def job(config, seed):
        model = samples.llama(seed, tie_word_embeddings=True)
        return Job(config, model, rows=samples.rows(ragged=True), steps=2)

    weights = {"weights": saved(name, job(None, 0).model)}
    return job({**config, "init": weights}, 7), plain_loop(job(None, 0), ranks=2)


def with_added_token(config):
    """Return a job whose samples use a token that has no embedding yet, and the right outcome."""

    def job(config):
        tokenizer, rows = samples.tokenizer(), samples.rows(targets=[9])
        tokenizer.add_tokens(["<tool>"])
        for row in rows:
            row["input_ids"][-2] = row["labels"][-2] = samples.VOCAB
        return Job(config, tokenizer=tokenizer, rows=rows, steps=2)

    right = job(None)
    fixkit.normalize_tokenizer(right.tokenizer, right.model)
    return job(config), plain_loop(right, ranks=2)


@contextlib.contextmanager
def _fresh_accelerate():
    environment = dict(os.environ)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        os.environ.clear()
        os.environ.update(environment)
