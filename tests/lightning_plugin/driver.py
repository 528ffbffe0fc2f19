"""Runs a job of the conformance suite in Lightning."""

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import fixkit
from fixkit.testing import Job, Outcome, samples
from fixkit_lightning import FixKit

UNWEIGHTED = ("loss", "loss.weigh_by_tokens", "accumulation warning")
FILL = {"collate": {"fill": {"input_ids": samples.PAD, "attention_mask": 0, "labels": -100}}}
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Steps:
    """The methods of a module that does a job, for the base class of either package."""

    earlier = 0

    def __init__(self, job):
        super().__init__()
        self.job, self.model, self.tokenizer, self.losses = job, job.model, job.tokenizer, []

    def loss(self, batch):
        return self.job.loss(self.model, batch) if self.job.loss else self.model(**batch).loss

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss if loss is None else loss.item())
        return loss

    def on_train_batch_start(self, batch, index):
        self.earlier = len(self.losses)

    def on_train_batch_end(self, outputs, batch, index):
        if self.automatic_optimization and len(self.losses) > self.earlier + 1:  # It was in parts.
            loss = outputs["loss"].item() * self.trainer.accumulate_grad_batches
            self.losses[self.earlier :] = [loss]

    def configure_optimizers(self):
        return self.job.make_optimizer(self.model.parameters())


class Module(Steps, L.LightningModule):
    pass


class Sharded(Module):
    def configure_model(self):
        shard(self.model, self.device_mesh)


def shard(model, mesh):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh["data_parallel"])


def cpu_scaler():
    """A shim: on a CPU, Lightning turns precision="16-mixed" into bf16, which has no scaler."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))


def loader(job, **more):
    sampler = None
    if job.sharding != "none":
        sampler = DistributedSampler(job.rows, 2, torch.distributed.get_rank(), shuffle=False)
    return DataLoader(job.rows, job.batch_size, sampler=sampler, collate_fn=job.collate_fn, **more)


def trainer(job, kind=L.Trainer, **more):
    settings = {
        **QUIET,
        "max_steps": job.steps,
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": job.clip,
        "plugins": [cpu_scaler()] if job.scaler else None,
    }
    if job.sharding == "ddp":
        settings.update(devices=2, strategy=DDPStrategy())
    elif job.sharding == "fsdp":
        settings.update(devices=2, strategy=ModelParallelStrategy(2, 1))
    return kind(**{**settings, **more})


def statuses(report, fix):
    return Outcome([], {}, report).statuses(fix)


def warned_of(report):
    """Return the fix, setting and topic of each warning."""
    return {(f.fix, f.setting, f.topic) for f in report.findings if f.status == "warning"}


def outcome(module, report=None):
    return Outcome(module.losses, weights_of(module.model), report)


def ragged(config=None, **more):
    """A job that Lightning cannot even batch without fixkit."""
    return Job(config, rows=samples.rows(ragged=True), **more)


def weights_of(model):
    if any(type(tensor).__name__ == "DTensor" for tensor in model.parameters()):
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return model.state_dict()


def train(job, kind=None, data=None, callbacks=(), **more):
    module = (kind or (Sharded if job.sharding == "fsdp" else Module))(job)
    ours = [] if job.config is None else [FixKit(**job.config)]
    if job.save_to:  # Lightning repeats a batch when it resumes from one that was saved after fit.
        saver = ModelCheckpoint(job.save_to, "last", every_n_train_steps=job.steps)
        callbacks, more = [*callbacks, saver], {**more, "enable_checkpointing": True}
    fitter = trainer(job, callbacks=[*callbacks, *ours], **more)
    for _ in range(job.applications - 1):
        fixkit.apply(fitter, job.config)
    fitter.fit(module, loader(job) if data is None else data, ckpt_path=job.resume_from)
    checkpoint = job.save_to and f"{job.save_to}/last.ckpt"
    report = ours[0].report if ours else None
    return Outcome(module.losses, weights_of(module.model), report, checkpoint)
