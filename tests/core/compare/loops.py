"""Records small loops as ``fixkit compare`` does, each in a fork and a folder of its own."""

import os
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # The first optimizer imports it, so each fork would.
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fixkit
from fixkit.commands.compare.recorder import StepRecorder
from fixkit.commands.compare.records import Plan, Scratch

STEPS, VOCAB, WIDTH, RATE = 4, 600, 32, 0.1


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 64, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.recompute = self.chunk = False

    def forward(self, ids):
        hidden = self.embed(ids)
        if self.recompute:
            hidden = checkpoint(self.block, hidden, use_reentrant=True)
        else:
            hidden = self.block(hidden)
        hidden, labels = hidden[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
        if self.chunk:
            return fixkit.linear_cross_entropy(hidden, self.head.weight, labels, chunk_tokens=8)
        return F.cross_entropy(self.head(hidden).float(), labels)


def batches():
    return torch.randint(VOCAB, (100, 4, 16), generator=torch.Generator().manual_seed(1))


def sgd(parameters, rate=RATE):
    return torch.optim.SGD(parameters, rate)


def adam(parameters, rate=1e-2):
    return torch.optim.AdamW(parameters, rate)


def plain(make=sgd, dtype=torch.float32, autocast=False, after_backward=None, **options):
    model = Model().to(dtype)
    vars(model).update(options)
    optimizer = make(model.parameters())
    for number, ids in enumerate(batches(), 1):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids)
        loss.backward()
        if after_backward:
            after_backward(model, number)
        optimizer.step()
        optimizer.zero_grad()


def accumulated():
    optimizer = sgd((model := Model()).parameters())
    for ids in batches():
        for half in ids.chunk(2):
            (model(half) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()


def with_a_closure():
    optimizer = sgd((model := Model()).parameters())

    def closure(ids):
        optimizer.zero_grad()
        model(ids).backward()

    def out_of_memory():
        raise MemoryError

    try:
        optimizer.step(out_of_memory)
    except MemoryError:
        for ids in batches():
            optimizer.step(closure=partial(closure, ids))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = sgd(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class Pair:
    def __init__(self, parameters):
        parameters = list(parameters)
        self.both = sgd(parameters[:3]), sgd(parameters[3:])

    def step(self):
        for optimizer in self.both:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.both:
            optimizer.zero_grad()


def scaled(overflows, make=sgd):
    optimizer = make((model := Model()).parameters())
    scaler, data = torch.amp.GradScaler("cpu"), batches()
    for ids, factor in zip([*data[:1].repeat(overflows, 1, 1), *data], range(200), strict=False):
        scaler.scale(model(ids) * (torch.inf if factor < overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def by_hand():
    weight = torch.ones(1, requires_grad=True)
    while True:
        weight.sum().backward()


def clip(model, number):
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def clip_as_accelerate_does(model, number):
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, norm)


def swap_two_rows(model, number):
    grad = model.head.weight.grad
    rows = [int(grad.norm(dim=1).argmax()), int(grad.norm(dim=1).argmin())]
    if number == 3:
        grad[rows] = grad[rows[::-1]]


def halve_the_head(model, number):
    model.head.weight.grad /= 2


def poison(model, number):
    model.head.weight.grad[5, 5] *= torch.nan if number == 2 else 1


LOOPS = {
    "plain": plain,
    "accumulated": accumulated,
    "closure": with_a_closure,
    "wrapped": partial(plain, Wrapper),
    "two optimizers": partial(plain, Pair),
    "recomputed": partial(plain, recompute=True),
    "scaled": partial(scaled, 2),
    "scaled and fused": partial(scaled, 2, partial(torch.optim.SGD, lr=RATE, fused=True)),
    "always skipped": partial(scaled, 100),
    "by hand": by_hand,
    "clipped": partial(plain, after_backward=clip),
    "clipped by a given norm": partial(plain, after_backward=clip_as_accelerate_does),
    "swapped": partial(plain, after_backward=swap_two_rows),
    "poisoned": partial(plain, after_backward=poison),
    "faster": partial(plain, partial(sgd, rate=RATE * 1.01)),
    "autocast faster": partial(plain, partial(adam, rate=1.01e-2), autocast=True),
}
for name, options in {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "autocast": {"autocast": True},
}.items():
    LOOPS[name] = partial(plain, adam, **options)
    LOOPS[f"{name} chunked"] = partial(plain, adam, chunk=True, **options)
    LOOPS[f"{name} halved"] = partial(plain, adam, after_backward=halve_the_head, **options)

if __name__ == "__main__":
    torch.set_num_threads(1)
    chunked_loss_is_imported = fixkit.linear_cross_entropy
    for name, loop in LOOPS.items():
        scratch = Scratch(Path(sys.argv[1], name))
        scratch.write_plan(Plan(STEPS, is_baseline=False))
        if not os.fork():
            try:
                StepRecorder(scratch, lambda: None, partial(os._exit, 0)).install()
                loop()
            except Exception:
                traceback.print_exc()
            os._exit(1)
        os.wait()
