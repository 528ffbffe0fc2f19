"""A hand-written loop under Fabric."""

import contextlib
import itertools
import json
from pathlib import Path

import lightning.fabric
import lightning_fabric
import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch.testing import assert_close

import fixkit
from fixkit.testing import (
    CHUNKED,
    Job,
    Outcome,
    assert_same_run,
    assert_same_weights,
    differ,
    plain_loop,
    samples,
)
from fixkit_lightning import FixKit
from tests.lightning_plugin import driver
from tests.lightning_plugin.driver import FILL, ragged, statuses


def make(package=lightning.fabric, **more):
    return package.Fabric(accelerator="cpu", **more)


def loop(fabric, job, order="together", before_optimizer=lambda model: None):
    loader = fabric.setup_dataloaders(driver.loader(job)) if order == "apart" else None
    if order == "together":
        model, optimizer = fabric.setup(job.model, job.make_optimizer(job.model.parameters()))
        loader = fabric.setup_dataloaders(driver.loader(job))
    else:
        model = fabric.setup_module(job.model)
        before_optimizer(model)
        optimizer = fabric.setup_optimizers(job.make_optimizer(model.parameters()))
    losses = []
    batches = itertools.islice(itertools.cycle(loader), job.steps * job.accumulate)
    for count, batch in enumerate(batches, 1):
        loss = model(**batch).loss
        fabric.backward(loss / job.accumulate)
        losses.append(loss.item())
        if count % job.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return Outcome(losses, driver.weights_of(job.model))


@pytest.mark.parametrize("package", [lightning.fabric, lightning_fabric])
@pytest.mark.parametrize("order", ["together", "apart"])
@pytest.mark.parametrize("way", ["apply", "callback", "entry point", "all"])
def test_every_way_in_gives_the_fixed_run(way, order, package, capsys):
    config = {"loss": {"chunk_tokens": 8}, **FILL}
    if way in ("entry point", "all"):
        Path("fixkit.yaml").write_text("collate: false" if way == "all" else json.dumps(FILL))
    callbacks = [FixKit(**config)] if way in ("callback", "all") else []
    reports = [callback.report for callback in callbacks]
    fabric = make(package, callbacks=callbacks)
    reports += [fixkit.apply(fabric, config)] if way in ("apply", "all") else []
    assert_same_run(loop(fabric, ragged(), order), plain_loop(ragged()))
    assert capsys.readouterr().err.count("fixkit report") == 1
    for report in reports:
        assert statuses(report, "loss") == statuses(report, "collate") == {"fixed"}
        assert statuses(report, "health") == {"not_needed"}


def test_a_batch_can_be_read_before_there_is_a_model():
    job = ragged()
    loader = make(callbacks=FixKit(**CHUNKED, **FILL)).setup_dataloaders(driver.loader(job))
    assert next(iter(loader))["input_ids"].shape == samples.pad(job.rows[:4])["input_ids"].shape


def test_without_a_config_a_fabric_is_left_alone():
    with pytest.raises(RuntimeError, match="equal size"):
        loop(make(), ragged())


@pytest.mark.parametrize("order", ["together", "apart"])
def test_fp16_weights_under_a_scaler(order):
    def train(*callbacks):
        # A shim: on a CPU, Fabric turns precision="16-mixed" into bf16, which has no scaler.
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
        fabric = make(plugins=[plugin], callbacks=list(callbacks))
        return loop(fabric, Job(model=samples.llama().half(), lr=0.1), order)

    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        train()
    fixed = train(callback := FixKit(**CHUNKED))
    assert_close(fixed.losses, plain_loop(Job(lr=0.1)).losses, rtol=2e-3, atol=0)
    assert statuses(callback.report, "precision") == {"fixed"}


def test_16_true_with_adam():
    def train(*callbacks):
        job = Job(optimizer="adamw", lr=1e-2, eps=1e-8)
        weights = loop(make(precision="16-true", callbacks=list(callbacks)), job).weights
        return all(tensor.isfinite().all() for tensor in weights.values())

    assert not train()
    assert train(FixKit(**CHUNKED))


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("sizes", [(1, 4), (4, 2)])
def test_accumulation_is_token_weighted(sizes, scaler):
    def train(*callbacks):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
        plugin.forward_context = contextlib.nullcontext  # The scaler alone, with no rounding.
        return loop(make(plugins=[plugin] * scaler, callbacks=list(callbacks)), job())

    def job():
        return Job(batch_size=sizes[0], accumulate=sizes[1])

    right, callback = plain_loop(job()), FixKit(**CHUNKED)
    assert differ(train(), right)
    assert_same_weights(train(callback), right)
    assert callback.report.summary["changed_result"] == ["loss.weigh_by_tokens"]
    assert not driver.warned_of(callback.report)


@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_the_other_modes_leave_accumulation_with_a_warning(mode):
    callback = FixKit(mode=mode)
    unpatched, left = (loop(make(callbacks=c), Job(accumulate=2)) for c in (None, callback))
    assert_close(left.weights, unpatched.weights, rtol=0, atol=0)
    assert driver.warned_of(callback.report) == {driver.UNWEIGHTED}


def test_init_weights_go_to_the_model_that_is_trained_and_not_to_a_teacher():
    samples.llama().save_pretrained("base")
    fabric = make(callbacks=FixKit(**CHUNKED, init={"weights": "base"}))
    teacher = fabric.setup(samples.llama(seed=1).eval())
    assert_same_run(loop(fabric, Job(model=samples.llama(seed=2)), "apart"), plain_loop(Job()))
    assert_close(teacher.state_dict(), samples.llama(seed=1).state_dict())


@pytest.mark.parametrize("moment", ["before setup", "before the optimizer"])
def test_a_checkpoint_that_the_script_loads_wins_over_init_weights(moment):
    samples.llama(seed=5).save_pretrained("base")
    make().save("saved.ckpt", {"model": samples.llama()})
    fabric = make(callbacks=FixKit(**CHUNKED, init={"weights": "base"}))
    job = Job(model=samples.llama(seed=2))

    def resume(model):
        fabric.load("saved.ckpt", {"model": model})

    if moment == "before setup":
        resume(job.model)
        resumed = loop(fabric, job)
    else:
        resumed = loop(fabric, job, "apart", resume)
    assert_same_weights(resumed, plain_loop(Job()))


def test_applying_after_setup_is_reported():
    fabric, job = make(), Job()
    model = fabric.setup(job.model)
    report = fixkit.apply(fabric, CHUNKED)
    fabric.backward(model(**samples.stack(job.rows)).loss)
    assert statuses(report, "loss") == {"warning"}


def test_the_scripts_own_hooks_may_have_the_names_of_a_trainers():
    class Own:
        def on_train_batch_end(self, loss):
            seen.append(loss)

    seen = []
    fabric = make(callbacks=[FixKit(), Own()])
    fabric.call("on_train_batch_end", loss=1)
    fabric.call("setup", stage="fit")
    assert seen == [1]
