"""Every check of the conformance suite, for the adapter of ``Loop``."""

import torch
from fixkit_tutorial.loop import Loop
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import OpenSuite, Outcome, samples


class TestLoop(OpenSuite):
    def train(self, job):
        loop = Loop(
            job.model,
            DataLoader(job.rows, job.batch_size, collate_fn=job.collate_fn),
            job.make_optimizer(job.model.parameters()),
            job.loss or samples.mean_loss,
            torch.amp.GradScaler("cpu", enabled=job.scaler),
            job.accumulate,
            job.clip,
            job.tokenizer,
        )
        report = None
        for _ in range(0 if job.config is None else job.applications):
            report = fixkit.apply(loop, job.config)
        loop.fit(job.steps, job.resume_from)
        if job.save_to:
            loop.save(job.save_to)
        return Outcome(loop.losses, job.model.state_dict(), report, job.save_to)
