"""A small language model, and a plain loop that tells fixkit about its steps."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import fixkit

VOCAB = 20
IDS = torch.arange(24).view(3, 8) * 7 % VOCAB


class Model(nn.Module):
    def __init__(self, width=16, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(vocab_size=VOCAB)
        self.embed = nn.Embedding(VOCAB, width)
        self.body = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(width, VOCAB)

    def forward(self, labels=IDS):
        return self.loss(self.body(self.embed(IDS)), labels)

    def loss(self, hidden, labels=IDS):
        return F.cross_entropy(self.head(hidden).float().flatten(0, 1), labels.roll(1, 1).flatten())


def watch(model, optimizers, config=None, **facts):
    """Return the steps and the report of a run whose training starts."""
    session = fixkit.Session({"report": False, **(config or {})})
    run = session.describe(model, training=True, optimizers=optimizers, **facts)
    return session.watch_steps(run), session.report


def train(
    model,
    optimizer=None,
    loss=None,
    *,
    steps=4,
    config=None,
    scaler=None,
    scheduler=None,
    closure=False,
    before_step=None,
    **facts,
):
    """Return the report. With ``closure``, the backward pass runs inside the optimizer's step."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    watched, report = watch(model, [optimizer], config, scaler=scaler is not None, **facts)

    def passes():
        value = watched.before_backward(loss(step) if loss else model())
        (scaler.scale(value) if scaler else value).backward()
        watched.after_backward()
        if before_step:
            before_step(step)
        return value

    try:
        for step in range(steps):  # noqa: B007
            optimizer.zero_grad()
            if closure:
                optimizer.step(passes)
            elif scaler:
                passes()
                scaler.step(optimizer)
                scaler.update()
            else:
                passes()
                optimizer.step()
            if scheduler:
                scheduler.step()
            watched.after_update()
    except BaseException as error:
        watched.on_error(error)
        error.report, error.step = report, step
        raise
    finally:
        watched.close()
    return report


def reported(report, fix="health"):
    """The findings of a fix, but for those that say that all is well."""
    assert any(finding.fix == fix for finding in report.findings) or fix != "health"
    return [f for f in report.findings if f.fix == fix and f.status != "not_needed"]


def outcome(finding):
    """What a test may rely on, besides the data in the message."""
    return finding.status, finding.setting, finding.topic
