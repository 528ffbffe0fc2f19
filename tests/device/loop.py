"""A small language model, and a plain loop that runs it with fixkit or without."""

import contextlib
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import fixkit
from tests.device import monitor
from tests.device.simulator import DEVICE, NAME

VOCAB = 64
CHUNKED = {"loss": {"chunk_tokens": 16}, "report": False}
FIRST_STEPS = 10  # In microbatches.


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        torch.manual_seed(0)
        self.config = SimpleNamespace(vocab_size=VOCAB)
        self.embed, self.head = nn.Embedding(VOCAB, width), nn.Linear(width, VOCAB)

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())


def batch(index, device=DEVICE):
    """Return ids and labels, ``[3, 8]``. The number of label tokens varies."""
    ids = (torch.arange(24).view(3, 8) * 7 + index) % VOCAB
    labels = ids.roll(1, 1)
    labels[:, : 1 + index % 4] = -100
    return ids.to(device), labels.to(device)


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **options)


def watch(model, optimizer, config=CHUNKED, **facts):
    """Apply every fix. Return the steps and the report."""
    session = fixkit.Session(config)
    run = session.describe(model, training=True, optimizers=[optimizer], **facts)
    session.fix(run)
    return session.watch_steps(run), session.report


def train(model, loss=mean_loss, config=CHUNKED, *, updates=10, make=None, autocast=None, **facts):
    """Accumulate two microbatches for each update. With no config, run them as one, without fixkit.

    Returns:
        The weights, the report, and fixkit's syncs in each microbatch, with its update if any.
    """
    optimizer = (make or (lambda weights: torch.optim.SGD(weights, 0.5)))(model.parameters())
    steps, report = (
        watch(model, optimizer, config, autocast=autocast, **facts) if config else (None, None)
    )
    device, syncs = next(model.parameters()).device, []
    casting = torch.autocast(NAME, autocast) if autocast else contextlib.nullcontext()
    for update in range(updates):
        batches = [batch(2 * update + part, device) for part in range(2)]
        if steps is None:
            batches = [tuple(map(torch.cat, zip(*batches, strict=True)))]
        for part, (ids, labels) in enumerate(batches, 1):
            is_last = part == len(batches)
            with monitor.counting_syncs() as seen:
                with casting:
                    value = loss(model(ids), labels)
                if steps is None:
                    value.backward()
                else:
                    (steps.before_backward(value, share=0.5, last=is_last) / 2).backward()
                    steps.after_backward()
                if is_last:
                    optimizer.step()
                    optimizer.zero_grad()
                if is_last and steps is not None:
                    steps.after_update()
            syncs.append(monitor.in_fixkit(seen))
    if steps is not None:
        steps.close()
    return SimpleNamespace(weights=weights_of(model), report=report, syncs=syncs)


def weights_of(model):
    return {name: value.cpu() for name, value in model.state_dict().items()}


def assert_syncs(syncs, most):
    """Check each microbatch after the first steps, over a whole period of the health check."""
    assert len(syncs) >= FIRST_STEPS + 10
    assert [places for places in syncs[FIRST_STEPS:] if len(places) > most] == []


def outcomes(report, status):
    return {(f.fix, f.setting) for f in report.findings if f.status == status}
