"""Runs on two ranks: the health check and the optimizer options under DDP, FSDP1 and FSDP2."""

import json
import math
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

import fixkit
from fixkit.fixes.health import tensors
from tests.core.health.loop import IDS, Model, outcome, reported, train, watch

LAYOUTS = ("ddp", "fsdp1", "fsdp1 flat", "fsdp2")
UNWEIGHTED = {"loss": {"weigh_by_tokens": False}}  # That fix has collectives of its own.
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def outcomes(report, fix="health"):
    return list(map(outcome, reported(report, fix)))


def wrap(model, layout):
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp2":
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model.body, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    options = {"device_id": torch.device("cpu"), "use_orig_params": layout == "fsdp1"}
    model.body = FullyShardedDataParallel(model.body, **options)
    return FullyShardedDataParallel(model, **options)


def whole(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return torch.cat([tensor.flatten().float() for tensor in state.values()])


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Embedding(20, 4)

    def forward(self):
        return self.body(torch.tensor(19)).square().sum()


@case
def healthy(layout):
    model = Model()
    model.scale = nn.Parameter(torch.ones(1))  # One rank's shard of it is empty.
    model.head.register_forward_hook(lambda _, args, output: output * model.scale)
    wrapped = wrap(model, layout)
    return [outcome(f) for f in train(wrapped, steps=12).findings if f.fix == "health"]


@case
def no_labels_on_one_rank(layout):
    model = wrap(Model(), layout)
    labels = torch.full_like(IDS, -100) if dist.get_rank() else IDS
    return outcomes(train(model, loss=lambda _: model(labels), steps=12))


@case
def nan_on_one_rank(layout):
    model = wrap(Model(), layout)
    if dist.get_rank():
        shards = (tensors.local_values(parameter) for parameter in model.parameters())
        next(shard for shard in shards if shard is not None).fill_(math.nan)
    train(model)


@case
def late_nan_on_one_rank(layout):
    model = wrap(Model(), layout)
    bad = 14 if dist.get_rank() else None
    train(model, loss=lambda step: model() * (math.nan if step == bad else 1), steps=30)


@case
def zero_gradients(layout):
    model = wrap(Model(), layout)
    return outcomes(train(model, loss=lambda _: model() * 0))


@case
def zero_weights(layout):
    model = Model()
    model.head.bias = None
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    train(wrap(model, layout))


@case
def a_loss_that_starts_late(layout):
    model = wrap(Model(), layout)
    return outcomes(train(model, loss=lambda step: model() * (step > 11), steps=14))


@case
def new_tokens_on_the_last_shard(layout):
    """Only the second rank's shard of the only trainable parameter gets gradients."""
    return outcomes(train(wrap(LastToken(), layout), steps=5))


@case
def a_rank_skips_a_step(layout):
    model = wrap(Model(), layout)
    optimizer = AdamW(model.parameters())
    steps, report = watch(model, [optimizer], UNWEIGHTED)
    for step in range(12):
        optimizer.zero_grad()
        steps.before_backward(model()).backward()
        steps.after_backward()
        if step or not dist.get_rank():
            optimizer.step()
            steps.after_update()
    steps.close()
    return outcomes(report)


@case
def uneven_data_in_a_warm_up(layout):
    if layout != "ddp":
        return []
    model = wrap(Model().bfloat16(), layout)
    optimizer = AdamW(model.parameters(), 0.1)
    settings = {"scheduler": LambdaLR(optimizer, lambda step: step > 3), "config": UNWEIGHTED}
    with model.join():
        report = train(model, optimizer, steps=2 if dist.get_rank() else 12, **settings)
    return outcomes(report)


@case
def stale_optimizer(layout):
    return outcomes(train(wrap(Model(), layout), AdamW(Model().parameters())))


@case
def check_raises_on_one_rank(layout):
    broken = (lambda _: 1 / 0) if dist.get_rank() else tensors.checksums
    with mock.patch.object(tensors, "checksums", broken), mock.patch.dict(os.environ):
        os.environ.pop("FIXKIT_RAISE_FAULTS", None)
        return outcomes(train(wrap(Model(), layout), steps=12))


@case
def lost_updates(layout):
    model = wrap(Model().bfloat16(), layout)
    return outcomes(train(model, AdamW(model.parameters(), 2e-6), closure=True), "precision")


@case
def stochastic(layout):
    model = wrap(Model().bfloat16(), layout)
    before = whole(model)
    torch.manual_seed(dist.get_rank())
    config = {"precision": {"bf16_updates": "stochastic"}}
    train(model, AdamW(model.parameters(), 2e-5), config=config)
    return (whole(model) - before).tolist()


@case
def eight_bit_resumed_without(layout):
    """Returns the distance from a run without fixkit, and how many moments were in 8 bits."""
    unpatched, model, resumed = (wrap(Model(128), layout) for _ in range(3))
    start = whole(unpatched)
    train(unpatched, AdamW(unpatched.parameters(), eps=1e-4))
    optimizer, other = (AdamW(each.parameters(), eps=1e-4) for each in (model, resumed))
    train(model, optimizer, steps=2, config={"precision": {"optimizer_state": "8bit"}})
    optimizer.zero_grad()
    weights, state = get_state_dict(model, optimizer)
    set_state_dict(resumed, other, model_state_dict=weights, optim_state_dict=state)
    train(resumed, other, steps=2)
    distance = (whole(resumed) - whole(unpatched)).norm() / (whole(unpatched) - start).norm()
    return distance.item(), sum(hasattr(s["exp_avg"], "codes") for s in optimizer.state.values())


@case
def fp16_with_a_frozen_part(layout):
    model = Model().half()
    model.body[0].bias.requires_grad_(layout == "fsdp1 flat")  # Flat units freeze as a whole.
    session = fixkit.Session({"report": False})
    session.fix(session.describe(model, training=True, sharding=layout[:4]), "precision")
    wrapped = wrap(model, layout)
    return outcomes(train(wrapped, AdamW(wrapped.parameters()), steps=2))


@case
def fp32_adapter_in_a_bf16_block(layout):
    """Returns what fixkit says before the wrapping, and after it or its failure."""
    model = Model().bfloat16().requires_grad_(False)
    model.body.adapter = nn.Identity()
    model.body.adapter.weight = nn.Parameter(torch.ones(2))
    session = fixkit.Session({"report": False})
    session.fix(session.describe(model, training=True, sharding=layout[:4]), "precision")
    early = [outcome(f) for f in session.report.findings if "FSDP1" in f.seen]
    try:
        session.watch_steps(session.describe(wrap(model, layout))).close()
    except ValueError as error:
        return early, str(error)
    return early, outcomes(session.report, "precision")


def main(folder):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {}
    # A CPU shim: FSDP1 asks for the current GPU.
    with mock.patch.object(torch.cuda, "current_device", return_value=torch.device("cpu")):
        for layout in LAYOUTS:
            for name, function in CASES.items():
                try:
                    results[f"{layout}: {name}"] = function(layout)
                except fixkit.FixkitError as error:
                    results[f"{layout}: {name}"] = [error.topic, str(error)]
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
