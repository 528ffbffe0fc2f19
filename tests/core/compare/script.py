"""A plain torch loop that sets no seed, resumes, and saves whenever it can.

``script.py CASE [--fork]``: with ``--fork`` it trains on two ranks that share one import of torch.
"""

import atexit
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch._dynamo
from torch import distributed, nn

import fixkit

CASE = sys.argv[1]


class Halve:
    """A fix that changes the result, and says so."""

    @fixkit.hookimpl
    def fixkit_fix_model(self, run):
        change = fixkit.Finding("halve", "fixed", "[bold]Too large.", effect="changed_result")
        run.report.add(finding := run.policy.decide(change, "halve the weights"))
        if finding is change:
            run.model.weight.data /= 2


def train():
    if "RANK" in os.environ:
        distributed.init_process_group("gloo", os.environ.get("STORE"), world_size=2, rank=rank())
    model = nn.Linear(40, 40)
    if CASE == "rescued":
        weights, model = model.state_dict(), nn.Linear(40, 40, device="meta")
        model.load_state_dict(weights)
        model.to("cpu")
    if os.path.exists("output/last.pt"):
        model.load_state_dict(torch.load("output/last.pt"))
    session = fixkit.Session({"mode": "fix"}, plugins=[Halve()] if CASE == "changed" else [])
    session.fix(session.describe(model))
    wrapped = nn.parallel.DistributedDataParallel(model) if distributed.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters())

    def save(*_):
        if rank() == 0:
            Path("output").mkdir(exist_ok=True)
            torch.save(model.state_dict(), "output/last.pt")
            torch.save(model.state_dict(), "best.pt")
            safetensors.torch.save_file(model.state_dict(), "model.safetensors")

    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    scale = random.random() + np.random.rand()
    if CASE == "unrepeatable":
        scale += random.SystemRandom().random() * 10
    workers = 1 if CASE == "healthy" else 0
    try:
        for batch in torch.utils.data.DataLoader(torch.randn(400, 40), 4, num_workers=workers):
            save()
            wrapped(batch * scale).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        save()


def rank():
    return int(os.environ.get("RANK", 0))


def forked(index):
    os.environ.update(RANK=str(index), STORE=f"file://{Path.cwd()}/store")
    train()


if __name__ == "__main__":
    if "--fork" in sys.argv:
        torch.set_num_threads(1)
        torch.multiprocessing.start_processes(forked, nprocs=2, start_method="fork")
    else:
        train()
