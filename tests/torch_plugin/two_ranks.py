"""Plain loops and Fabric under DDP. Both ranks of a launch run this."""

import contextlib
import itertools
import os

import lightning.fabric
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fixkit.testing import Job, plain_loop, samples
from fixkit_lightning import FixKit
from tests.torch_plugin.driver import CHUNKED, LM, batch, enabled, fit, statuses, warnings

RANK = int(os.environ["RANK"])


def fp16_weights_that_ddp_has_wrapped_stay_in_step(wrap):
    def train(config, model):
        torch.compiler.reset()
        with enabled(config):
            replica = wrap(model)
            optimizer = torch.optim.SGD(replica.parameters(), 0.5)
            if RANK == 0:
                with torch.no_grad():
                    model(batch(0))
            scaler = torch.amp.GradScaler("cpu")
            fit(lambda ids: replica(ids[RANK::2]), optimizer, scaler=scaler)
        return model

    model = train(CHUNKED, LM().half())
    assert_close(model.state_dict(), train(None, LM().half().float()).state_dict())
    assert statuses(model, "precision") == statuses(model, "loss") == {"fixed"}


def a_sharded_model_is_chunked():
    def train(config):
        with enabled(config):
            model = fully_shard(LM(), mesh=distributed.init_device_mesh("cpu", (2,)))
            fit(lambda ids: model(ids[RANK::2]), torch.optim.SGD(model.parameters(), 0.5))
        return model, {name: p.full_tensor() for name, p in model.state_dict().items()}

    model, weights = train(CHUNKED)
    assert_close(weights, train(None)[1])
    assert statuses(model, "loss") == {"fixed"}
    assert not warnings(model)


def accumulate(job, model, optimizer, backward, no_sync):
    batches = iter(DataLoader(job.rows[RANK::2], 2, collate_fn=list))
    while some := list(itertools.islice(batches, job.accumulate)):
        for rows in some:
            with contextlib.nullcontext() if rows is some[-1] else no_sync():
                backward(model(**samples.stack(rows)).loss / len(some))
        optimizer.step()
        optimizer.zero_grad()


def in_a_plain_loop(job, skips_sync):
    with enabled(job.config):
        replica = DistributedDataParallel(job.model)
        no_sync = replica.no_sync if skips_sync else contextlib.nullcontext
        optimizer = job.make_optimizer(replica.parameters())
        accumulate(job, replica, optimizer, torch.Tensor.backward, no_sync)


def under_fabric(job, skips_sync):
    callbacks = [] if job.config is None else [FixKit(**job.config)]
    fabric = lightning.fabric.Fabric(
        accelerator="cpu", strategy="ddp", devices=2, callbacks=callbacks
    )
    fabric.launch()
    model, optimizer = fabric.setup(job.model, job.make_optimizer(job.model.parameters()))
    accumulate(
        job, model, optimizer, fabric.backward, lambda: fabric.no_backward_sync(model, skips_sync)
    )


def ranks_give_the_update_of_one_batch(train):
    for steps, count, skips_sync in ((4, 1, False), (2, 3, False), (2, 3, True)):
        right, unpatched, fixed = (
            Job(config, batch_size=2, accumulate=count, steps=steps)
            for config in (None, None, {"report": False})
        )
        plain_loop(right, ranks=2)
        train(unpatched, skips_sync)
        train(fixed, skips_sync)
        assert (unpatched.model.lm_head.weight - right.model.lm_head.weight).abs().max() > 1e-3
        assert_close(fixed.model.state_dict(), right.model.state_dict(), rtol=1e-4, atol=1e-5)
        assert not warnings(fixed.model)


def a_pass_on_one_rank_waits_for_no_other():
    def loss(ids):
        if RANK == 0:
            torch.ones((), requires_grad=True).backward()
        return replica(ids[RANK::2])

    with enabled({}):
        replica = DistributedDataParallel(model := LM())
        fit(loss, torch.optim.SGD(model.parameters(), 0.5))
    assert not warnings(model)


def one_rank_may_retain_the_graph_and_train_a_probe(factor):
    def train(config):
        with enabled(config):
            replica = DistributedDataParallel(model := LM())
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            for step in range(4):
                (factor * replica(batch(step)[RANK::2])).backward(retain_graph=RANK == 0)
                optimizer.step()
                optimizer.zero_grad()
                if RANK == 0 and step == 1:
                    probe = LM(seed=1)
                    fit(probe, kept := torch.optim.SGD(probe.parameters(), 0.5))
                    assert kept.param_groups
        return model.state_dict()

    assert_close(train({}), train(None))


if __name__ == "__main__":
    os.mkdir(f"rank{RANK}")
    os.chdir(f"rank{RANK}")
    distributed.init_process_group("gloo")
    for wrap in (
        DistributedDataParallel,
        lambda model: DistributedDataParallel(torch.compile(model, backend="eager")),
        lambda model: torch.compile(DistributedDataParallel(model), backend="eager"),
    ):
        fp16_weights_that_ddp_has_wrapped_stay_in_step(wrap)
    a_sharded_model_is_chunked()
    a_pass_on_one_rank_waits_for_no_other()
    for factor in (1, 3):  # With 3, the ranks have stopped exchanging their counts.
        one_rank_may_retain_the_graph_and_train_a_probe(factor)
    ranks_give_the_update_of_one_batch(in_a_plain_loop)
    ranks_give_the_update_of_one_batch(under_fabric)
