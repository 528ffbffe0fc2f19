"""Random training loops peak at no more than 1.05x the memory of the same loops without fixkit.

The model is little but its head, so nothing else hides an excess. Sizes are a sixteenth of real
ones on each axis, and so are the default chunks. About 2 in 100 other seeds exceed it: a tensor as
large as the logits is combined with them, and so copied; or autocast casts the weight, and the
batch has fewer tokens than the hidden size; or a metric keeps its graph through the step.
"""

import gc
import itertools
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch._C._profiler import RecordScope

from fixkit.fixes.loss.chunked import sizes
from fixkit.fixes.loss.deferred import storage
from tests.core.loss.support import TinyLM, fix, statuses

VOCAB = 2048


@pytest.fixture(autouse=True)
def _scaled_down(monkeypatch):
    monkeypatch.setattr(sizes, "_MIB", sizes._MIB // 16**2)
    monkeypatch.setattr(sizes, "_TILE", sizes._TILE // 16)
    monkeypatch.setattr(storage, "_LEAST_CHUNK", storage._LEAST_CHUNK // 16)


def peak_bytes(function):
    """From the allocator's own events, so copy-on-write and kernels' temporaries count too."""
    profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    config, activities = profile.config(), profile.kineto_activities
    torch.autograd._prepare_profiler(config, activities)
    # To record each operation as well would take most of the time.
    torch.autograd._enable_profiler(config, activities, {RecordScope.USER_SCOPE})
    gc.disable()  # Memory that waits for the collector is held.
    try:
        function()
    finally:
        gc.enable()
        events = torch.autograd._disable_profiler().events()
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def hooked(z, step):
    z.register_hook(lambda grad: grad.clamp(-1, 1))
    return z


def retained(z, step):
    z.retain_grad()
    return z


def banned(z, step):
    z[..., 0] = -100
    return z


# Each maps ``[2, tokens, VOCAB]`` logits to logits of that shape.
CHANGES = {
    "float": lambda z, step: z.float(),
    "temperature": lambda z, step: z / 2,
    "soft cap": lambda z, step: (z / 30).tanh() * 30,
    "bias": lambda z, step: z + torch.ones(VOCAB, dtype=z.dtype),
    "noise": lambda z, step: z + torch.rand(z.shape, dtype=z.dtype),
    "mask": lambda z, step: z.masked_fill(torch.rand(z.shape) < 0.1, -100),
    "rotated": lambda z, step: torch.cat([z[:, 1:], z[:, :1]], 1),
    "second pass": lambda z, step: torch.cat([z[:1], step.student()[1:]]),
    "ensemble": lambda z, step: torch.stack([z, step.teacher()]).mean(0),
    "dropout": lambda z, step: F.dropout(z, 0.1),
    "hook": hooked,
    "retain_grad": retained,
    "banned": banned,
}


def cross_entropy(z, step, shift=1):
    return F.cross_entropy(z[:, :-shift].reshape(-1, VOCAB), step.labels[:, shift:].reshape(-1))


def kl_div(z, teacher):
    return F.kl_div(z.log_softmax(-1), teacher.softmax(-1), reduction="batchmean")


def jensen_shannon(z, step):
    sides = [z.log_softmax(-1), step.teacher().log_softmax(-1)]
    mixture = torch.stack([side - 0.7 for side in sides]).logsumexp(0)
    terms = sum(F.kl_div(mixture, side, reduction="none", log_target=True) for side in sides)
    return terms[step.labels >= 0].sum()


def hooked_after_the_loss(z, step):
    loss = cross_entropy(z, step)
    z.retain_grad()
    return loss


def gradient_penalty(z, step):
    loss = cross_entropy(z, step)
    return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()


LOSSES = {
    "cross-entropy": cross_entropy,
    "unshifted": lambda z, step: F.cross_entropy(z.flatten(0, 1), step.labels.flatten()),
    "several": lambda z, step: sum(cross_entropy(z, step, shift) for shift in (1, 2, 3)),
    "by sample": lambda z, step: sum(map(F.cross_entropy, z, step.labels)),
    "log-probs": lambda z, step: z.log_softmax(-1).gather(-1, step.ids[..., None]).sum(),
    "z-loss": lambda z, step: z.logsumexp(-1).square().mean(),
    "mean": lambda z, step: z.mean(),
    "entropy": lambda z, step: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    "distillation": lambda z, step: kl_div(z, step.teacher()),
    "stored teacher": lambda z, step: kl_div(z, torch.rand(z.shape, dtype=z.dtype)),
    "two passes": lambda z, step: kl_div(z, step.student()),
    "jensen-shannon": jensen_shannon,
    "last token": lambda z, step: F.cross_entropy(z[:, -1], step.ids[:, -1]),
    "soft tokens": lambda z, step: (z.softmax(-1) @ torch.ones(VOCAB, 4, dtype=z.dtype)).sum(),
    "hooked after the loss": hooked_after_the_loss,
    "gradient penalty": gradient_penalty,
}
METRICS = {
    "accuracy": lambda z: z.argmax(-1),
    "confidence": lambda z: z.detach().softmax(-1).max(-1).values,
    "confidence with its graph": lambda z: z.softmax(-1).amax(-1).mean(),
    "spread": lambda z: z.detach().std(),
    "one token": lambda z: z.detach()[0, -1].clone(),
    "the logits": lambda z: z,
}


@dataclass
class Case:
    tokens: int
    hidden: int
    precision: str
    head: str
    optimizer: str
    changes: list
    losses: list
    before_backward: list
    after_step: list

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)

        def some(table, *counts):
            return rng.sample(sorted(table), rng.choice(counts))

        return cls(
            rng.choice([28, 40, 64, 128]),
            rng.choice([16, 64, 128]),
            rng.choice(["fp32", "bf16", "autocast"]),
            rng.choice(["trained", "trained", "tied", "frozen"]),
            rng.choice(["SGD", "AdamW"]),
            some(CHANGES, 0, 0, 1, 1, 2),
            some(LOSSES, 1, 1, 2),
            some(METRICS, 0, 0, 1),
            some(METRICS, 0, 0, 1),
        )


class Loop:
    """Two updates of a student, and of a teacher that is its moving average."""

    def __init__(self, case, with_fixkit):
        self.case = case
        torch.manual_seed(0)
        self.model, self.average = self._model(), None
        if {"ensemble", "distillation", "jensen-shannon"} & {*case.changes, *case.losses}:
            self.average = self._model().requires_grad_(False)
        models = filter(None, (self.model, self.average)) if with_fixkit else ()
        self.reports = [fix(model, chunk=None) for model in models]
        self.ids = torch.randint(VOCAB, (2, case.tokens // 2))
        self.labels = self.ids.masked_fill(torch.arange(case.tokens // 2) % 5 == 2, -100)

    def _model(self):
        case = self.case
        model = TinyLM(case.hidden, VOCAB, bias=False, tied=case.head == "tied")
        if case.head != "tied":
            model.embed = torch.nn.Embedding(16, case.hidden)
        model.head.requires_grad_(case.head != "frozen")
        return model.bfloat16() if case.precision == "bf16" else model

    def student(self):
        return self.model(self.ids % self.model.embed.num_embeddings)

    def teacher(self):
        return self.average(self.ids % self.model.embed.num_embeddings)

    def run(self):
        case = self.case
        optimizer = getattr(torch.optim, case.optimizer)(self.model.parameters(), 1e-3)
        for _ in range(2):
            with torch.autocast("cpu", enabled=case.precision == "autocast"):
                logits = self.student()
                for name in case.changes:
                    logits = CHANGES[name](logits, self)
                loss = sum(LOSSES[name](logits, self) for name in case.losses)
            logged = [METRICS[name](logits) for name in case.before_backward]
            if not case.after_step:
                del logits
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if self.average is not None:
                self.average.head.weight.lerp_(self.model.head.weight.detach(), 0.1)
            logged += [METRICS[name](logits) for name in case.after_step]


def measure(case):
    """Return the peak with fixkit over the peak without, and whether a step was chunked."""
    reports = []

    def run(with_fixkit):
        loop = Loop(case, with_fixkit)
        loop.run()
        reports.extend(loop.reports)

    without, with_fixkit = (peak_bytes(lambda on=on: run(on)) for on in (False, True))
    return with_fixkit / without, "fixed" in statuses(reports[0])


@pytest.mark.parametrize("block", range(4))
def test_random_loops(block):
    cases = [Case.draw(seed) for seed in range(block * 25, block * 25 + 25)]
    ratios, chunked = zip(*map(measure, cases), strict=True)
    assert [(r, case) for r, case in zip(ratios, cases, strict=True) if r > 1.05] == []
    assert sum(chunked) >= 5
    assert min(ratios) < 0.6
