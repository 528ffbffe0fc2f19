"""Plain loops, and what ``fixkit run`` does to them, in a way that a test can undo."""

import contextlib
import itertools
import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import Outcome, samples
from fixkit_torch.patches import Patches

CHUNKED = {"loss": {"chunk_tokens": 8}}
VOCAB = 64


@contextlib.contextmanager
def enabled(config):
    """For the config None, fixkit stays off."""
    patches = Patches()
    if config is not None:
        Path("fixkit.json").write_text(json.dumps(config))
        os.environ["FIXKIT_CONFIG"] = "fixkit.json"
        patches.install()
    try:
        yield
    finally:
        patches.uninstall()
        os.environ.pop("FIXKIT_CONFIG", None)


def report_of(model):
    return getattr(fixkit.Session.of(model), "report", None)


def statuses(model, fix):
    return {found.status for found in report_of(model).findings if found.fix == fix}


def warnings(model):
    return [found.message for found in report_of(model).findings if found.status == "warning"]


class LM(nn.Module):
    """It declares no head, and computes its own loss."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.wte, self.mix = nn.Embedding(VOCAB, 8), nn.Linear(8, 8)
        self.lm_head = nn.Linear(8, VOCAB, bias=False)

    def forward(self, ids):
        return self.loss(ids)

    def loss(self, ids):
        logits = self.lm_head(self.mix(self.wte(ids[:, :-1])).tanh())
        return F.cross_entropy(logits.view(-1, VOCAB), ids[:, 1:].reshape(-1))


def batch(seed):
    return torch.randint(VOCAB, (4, 17), generator=torch.Generator().manual_seed(seed))


def fit(forward, *optimizers, steps=4, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        scaler.scale(forward(batch(step))).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()


def train(job):
    """Run a job of the conformance suite."""
    with enabled(job.config):
        model, losses = job.model, []
        optimizer = job.make_optimizer(model.parameters())
        scaler = torch.amp.GradScaler("cpu", enabled=job.scaler)
        loader = DataLoader(job.rows, job.batch_size, collate_fn=job.collate_fn)
        if job.applications > 1:
            fixkit.apply(model)
        if job.resume_from:
            saved = torch.load(job.resume_from)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            losses = saved["losses"]
        while len(losses) < job.steps:
            batches = iter(loader)
            while len(losses) < job.steps and (
                some := [*itertools.islice(batches, job.accumulate)]
            ):
                for one in some:
                    loss = (job.loss or samples.mean_loss)(model, one)
                    scaler.scale(loss / len(some)).backward()
                scaler.unscale_(optimizer)
                if job.clip:
                    nn.utils.clip_grad_norm_(model.parameters(), job.clip)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                losses.append(loss.item())
        if job.save_to:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "losses": losses}, job.save_to)
    return Outcome(losses, model.state_dict(), report_of(model), job.save_to)
