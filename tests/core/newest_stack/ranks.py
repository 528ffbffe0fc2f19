"""Run on two ranks: trains each parallel layout with and without fixkit, and saves the outcomes."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.core.loss.support import CHUNK, TinyLM, fix, own_loss, statuses

VOCAB = 38


class Model(TinyLM):
    def __init__(self):
        super().__init__(vocab=VOCAB)
        self.spare = torch.nn.Linear(2, 2).requires_grad_(False)

    def forward(self, ids, labels):
        logits = super().forward(ids)
        return {"loss": own_loss(logits, labels), "logits": logits}


def ddp(model, **options):
    model.spare.requires_grad_(bool(options))
    return DistributedDataParallel(model, **options)


def fsdp2(model, *units, **options):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def fsdp1(model, **options):
    return FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=True, **options
    )


def tensor_parallel(model):
    plan = {"head": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


LAYOUTS = {
    "ddp": ddp,
    "ddp, unused parameters": lambda m: ddp(m, find_unused_parameters=True),
    "ddp, static graph": lambda m: ddp(m, static_graph=True),
    "fsdp2, head in the root": lambda m: fsdp2(m, m.body),
    "fsdp2, root resharded": lambda m: fsdp2(m, m.body, reshard_after_forward=True),
    "fsdp2, head in its own unit": lambda m: fsdp2(m, m.body, m.head),
    "fsdp2, gathered in fp32": lambda m: fsdp2(
        m, m.head, mp_policy=MixedPrecisionPolicy(torch.float32, output_dtype=torch.float64)
    ),
    "fsdp1, head in the root": fsdp1,
    "fsdp1, head in its own unit": lambda m: fsdp1(
        m, auto_wrap_policy=lambda module, recurse, **_: recurse or module is m.head
    ),
    "tensor-parallel head": tensor_parallel,
}


def after_a_silent_write(out, labels):
    out["logits"].data.mul_(2)
    return own_loss(out["logits"], labels)


LOSSES = {
    "after a silent write": after_a_silent_write,
    "inside forward": lambda out, labels: out["loss"],
    "outside forward": lambda out, labels: own_loss(out["logits"] * 2, labels),
    "by hand": lambda out, labels: (
        out["loss"] + (out["logits"].softmax(-1).square().sum(-1) * (labels >= 0)).sum()
    ),
    "full logits": lambda out, labels: out["loss"] + out["logits"].cumsum(-1).mean(),
}


def batch(step, rank):
    """Rank 1 has fewer tokens; then no label token; then too few tokens to be deferred."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    length = 9 if rank == 0 else [5, 5, 2][step]
    ids, labels = torch.randint(VOCAB, (2, 2, length), generator=generator)
    labels[:, 0] = -100
    return ids, labels.fill_(-100) if (step, rank) == (1, 1) else labels


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(layout, loss, fixed):
    torch.manual_seed(0)
    if loss in SLICE_SIZES:
        model, loss = Headless(SLICE_SIZES[loss]).double(), "outside forward"
        report = fix(model, loss={"chunk_tokens": CHUNK}) if fixed else None
    else:
        model = Model().double()
        report = fix(model) if fixed else None
    model = LAYOUTS[layout](model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rank = 0 if layout == "tensor-parallel head" else dist.get_rank()
    record = []
    for step in range(3):
        ids, labels = batch(step, rank)
        out = model(ids, labels)
        value = LOSSES[loss](out, labels)
        value.backward()
        grads = [whole(p.grad) for p in model.parameters() if p.grad is not None]
        optimizer.step()
        optimizer.zero_grad()
        record.append((value.detach(), grads, out["logits"].detach().amax(-1)))
    return record, report and statuses(report)


class Headless(Model):
    """Its head is not named, and is its embedding's weight."""

    def __init__(self, slice_size):
        super().__init__()
        del self.head
        self.slice_size = slice_size

    def forward(self, ids, labels):
        slices = self.body(self.embed(ids)).tanh().split(self.slice_size, 1)
        logits = torch.cat([hidden @ self.embed.weight.T for hidden in slices], 1)
        return {"loss": own_loss(logits, labels), "logits": logits}


HEADLESS_LAYOUTS = [name for name in LAYOUTS if "ddp" in name or "root" in name]
SLICE_SIZES = {"embedding": 100, "embedding, on slices": 2}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    outcomes = {
        (layout, loss): [train(layout, loss, fixed) for fixed in (False, True)]
        for layout in LAYOUTS
        for loss in (*LOSSES, *SLICE_SIZES)
        if loss in LOSSES or layout in HEADLESS_LAYOUTS
    }
    torch.save(outcomes, Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.barrier()
    dist.destroy_process_group()
