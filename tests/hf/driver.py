"""Runs a job of the conformance suite in the Trainer."""

import torch
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import fixkit
from fixkit.testing import Outcome
from tests.hf import tiny


def train(job, **arguments):
    losses = []

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *args, **kwargs):
            return torch.utils.data.SequentialSampler(self.train_dataset)

        def _maybe_log_save_evaluate(self, loss, *args, **kwargs):
            if self.control.should_log:  # transformers 4 rounds what it logs.
                losses.append(loss.item())
            return super()._maybe_log_save_evaluate(loss, *args, **kwargs)

    class OwnLoss(InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return job.loss(model, inputs)

    settings = {
        "output_dir": job.save_to or "output",
        "max_steps": job.steps,
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "max_grad_norm": job.clip or 0,
        "lr_scheduler_type": "constant",
        "fp16": job.scaler,
        "save_strategy": "steps" if job.save_to else "no",
        "save_steps": job.steps,
        **arguments,
    }
    trainer = tiny.trainer(
        job.model,
        OwnLoss if job.loss else InOrder,
        settings,
        train_dataset=job.rows,
        data_collator=job.collate_fn,
        processing_class=job.tokenizer,
        optimizers=(job.make_optimizer(job.model.parameters()), None),
    )
    if job.scaler:
        tiny.add_cpu_scaler(trainer.accelerator)
    report = None
    for _ in range(0 if job.config is None else job.applications):
        report = fixkit.apply(trainer, job.config)
    trainer.train(job.resume_from)

    weights = job.model.state_dict()
    if job.sharding == "fsdp":
        weights = get_model_state_dict(job.model, options=StateDictOptions(full_state_dict=True))
    return Outcome(losses, weights, report, job.save_to and f"{job.save_to}/checkpoint-{job.steps}")
