"""Runs on each of two gloo ranks, and writes down which of its checks failed."""

import functools
import json
import os
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch.strategies import FSDPStrategy
from torch.testing import assert_close

import fixkit
from fixkit.commands.run.import_hooks import watch_imports
from fixkit.testing import CHUNKED, Job, assert_same_weights, differ, plain_loop, ranks, samples
from fixkit.testing.checks.hooks import ORDER, recording
from fixkit.testing.samples import ADAM
from fixkit_lightning import FixKit
from tests import apart
from tests.lightning_plugin import driver, test_fabric

BATCH = samples.stack(samples.rows(2))
CHECKS = {}


def check(*cases):
    def register(function):
        for case in cases or [()]:
            name = "-".join([function.__name__, *map(str, case)])
            CHECKS[name] = functools.partial(function, *case)
        return function

    return register


for function in ranks.CHECKS:
    for sharding in ("ddp", "fsdp"):
        CHECKS[f"{function.__name__}-{sharding}"] = functools.partial(
            function, driver.train, sharding
        )


def llama(ties="untied", device="cpu"):
    with torch.device(device):
        return samples.llama(tie_word_embeddings=ties == "tied")


def saved(ties="untied"):
    """Return a config whose init.weights holds the model that a normal load gives."""
    llama(ties).save_pretrained(ties)
    dist.barrier()
    return {**CHUNKED, "init": {"weights": ties}}


def job(config, model, **more):
    """Every sample has as many label tokens, so that Lightning's own weighting is right too."""
    settings = {"rows": samples.rows(targets=[9]), "steps": 2, "sharding": "fsdp", **more}
    return Job(config, model, **settings)


def loaded_on_meta(ties="untied"):
    model = llama(ties, "meta")
    with warnings.catch_warnings():
        warnings.simplefilter("default")  # As in a script.
        assert not model.load_state_dict(llama(ties).state_dict()).missing_keys
    return model


class Logits(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == 0:
            with torch.no_grad():
                self.values = trainer.model(BATCH["input_ids"]).clone()


class Answering:
    def forward(self, ids):
        return self.model(ids).logits


class Sharded(Answering, driver.Sharded):
    pass


class Unsharded(Answering, driver.Module):
    pass


class BuiltOnMeta(Sharded):
    def __init__(self, job):
        super().__init__(job)
        del self.model

    def configure_model(self):
        self.model = self.job.model
        super().configure_model()


def assert_loads(config, model, ties, kind=Sharded, **more):
    result = driver.train(job(config, model), kind, callbacks=[logits := Logits()], **more)
    assert_close(logits.values, llama(ties)(BATCH["input_ids"]).logits)
    assert_same_weights(result, plain_loop(job(None, llama(ties)), ranks=2))
    return result


@check(["untied"], ["tied"])
def init_weights_reach_the_shards(ties):
    driver.train(job(None, loaded_on_meta(ties)), Sharded, callbacks=[unpatched := Logits()])
    assert not torch.allclose(unpatched.values, llama(ties)(BATCH["input_ids"]).logits, atol=0.1)
    for kind in (Sharded, BuiltOnMeta):
        fixed = assert_loads(saved(ties), llama(ties, "meta"), ties, kind)
        assert fixed.statuses("init") == {"fixed"}
        assert not fixed.messages("warning")


@check()
def a_load_that_did_nothing_stops_the_run():
    module, lost = Sharded(job(None, loaded_on_meta())), FixKit(**CHUNKED)
    with pytest.raises(fixkit.FixkitError, match=r"init\.weights"):
        driver.trainer(module.job, callbacks=[lost]).fit(module, driver.loader(module.job))
    assert not module.losses
    assert "stopped" in driver.statuses(lost.report, "init")


@check()
def training_from_scratch_is_allowed():
    result = driver.train(job(CHUNKED, llama(device="meta"), steps=8, **ADAM))
    assert sum(result.losses[-2:]) < sum(result.losses[:2])
    assert not result.messages("warning")


@check([True], [False])
def a_meta_model_keeps_its_resumed_weights(names_weights):
    first = driver.train(job(None, llama(), save_to=f"first-{names_weights}", **ADAM))
    config, more = saved() if names_weights else CHUNKED, {"resume_from": first.checkpoint}
    resumed = driver.train(job(config, llama(device="meta"), steps=4, **more, **ADAM))
    assert_same_weights(resumed, plain_loop(job(None, llama(), steps=4, **ADAM), ranks=2))
    assert not resumed.messages("warning")


@check()
def a_source_that_one_rank_lacks_stops_both():
    config = saved()
    if dist.get_rank() == 1:
        Path("empty").mkdir()
        config["init"] = {"weights": "empty"}
    with pytest.raises(fixkit.FixkitError, match="empty"):
        driver.train(job(config, llama(device="meta")))


@check(["ddp", "16-mixed"], ["ddp", "16-true"], ["fsdp", "32-true"])
def fp16_weights_train_and_stay_in_sync(sharding, precision):
    settings = {"sharding": sharding, "lr": 1e-3, "optimizer": "adamw", "eps": 1e-3}
    more = {} if precision == "16-mixed" else {"precision": precision}
    fixed = driver.train(job(CHUNKED, llama().half(), scaler=not more, **settings), **more)
    rounded = llama()
    rounded.load_state_dict(llama().half().state_dict())
    right = plain_loop(job(None, rounded, **settings), ranks=2)
    assert differ(fixed, plain_loop(job(None, llama(), steps=0)))
    # With a scaler the passes are in fp16, and each step moves a weight by up to 1e-3.
    assert_close(fixed.weights, right.weights, rtol=0, atol=1e-5 if more else 2e-4)
    dist.all_gather_object(both := [None, None], fixed.weights)
    assert_close(*both, rtol=0, atol=0)


@check(["cpu"], ["meta"])
def embeddings_grow_before_configure_model_shards_them(device):
    tokenizer = samples.tokenizer()
    tokenizer.add_tokens(["<turn>"])
    grown = job(saved(), llama(device=device), tokenizer=tokenizer, lr=0.0)
    grown.rows[0]["input_ids"][0] = samples.VOCAB
    table = driver.train(grown).weights["model.embed_tokens.weight"]
    assert_close(table[: samples.VOCAB], llama().model.embed_tokens.weight)
    assert len(table) > samples.VOCAB
    assert table.isfinite().all()


class FSDPOnCPU(FSDPStrategy):
    """A shim: Lightning refuses a CPU for this class only, and FSDP1 must be told to use one."""

    def setup(self, trainer):
        fsdp = torch.distributed.fsdp.FullyShardedDataParallel
        construct = fsdp.__init__

        def on_cpu(*args, **kwargs):
            construct(*args, **{**kwargs, "device_id": torch.device("cpu")})

        with mock.patch.object(fsdp, "__init__", on_cpu):
            super().setup(trainer)

    def teardown(self):
        self.weights = self.model.state_dict()  # Lightning's way offloads, which crashes on a CPU.


@check(["untied"], ["tied"])
def init_weights_under_fsdp1_with_a_cpu_shim(ties):
    strategy = FSDPOnCPU(
        auto_wrap_policy={type(llama().model.layers[0])},
        param_init_fn=lambda module: module.to_empty(device="cpu", recurse=False),
    )
    module, callbacks = Unsharded(job(None, llama(ties, "meta"))), [FixKit(**saved(ties)), Logits()]
    trainer = driver.trainer(module.job, strategy=strategy, callbacks=list(callbacks))
    trainer.fit(module, driver.loader(module.job))
    assert_close(callbacks[1].values, llama(ties)(BATCH["input_ids"]).logits)
    assert not driver.warned_of(callbacks[0].report)
    if dist.get_rank() == 0:
        weights = {name.removeprefix("model."): value for name, value in strategy.weights.items()}
        right = plain_loop(job(None, llama(ties)), ranks=2)
        assert_close(weights, right.weights, rtol=1e-4, atol=1e-5)


@check(["ddp", "together"], ["fsdp", "apart"])
def fabric_loads_init_weights(sharding, order):
    def parallelize(model, mesh):
        driver.shard(model, mesh)
        return model

    strategy = fabric_strategies.ModelParallelStrategy(parallelize, 2, 1)
    fabric = test_fabric.make(devices=2, strategy=strategy if sharding == "fsdp" else "ddp")
    fabric.launch()
    fixkit.apply(fabric, saved("tied"))
    trained = test_fabric.loop(fabric, job(None, llama("tied", "meta")), order)
    assert_same_weights(trained, plain_loop(job(None, llama("tied")), ranks=2))


@check(["ddp"], ["fsdp"], ["fsdp1"])
def hooks_are_first_called_in_order(sharding):
    more = {"strategy": FSDPOnCPU(), "kind": Unsharded} if sharding == "fsdp1" else {}
    with pytest.MonkeyPatch.context() as monkeypatch:
        recorder = recording(monkeypatch)
        driver.train(job(CHUNKED, llama(), sharding=sharding.rstrip("1"), steps=1), **more)
    assert recorder.first_calls == ORDER


@check(["untied"], ["tied"])
def under_fixkit_run_the_scripts_own_load_works(ties):
    """These come last: they do what ``fixkit run`` does as a process starts, and that stays."""

    class LoadsAfterSharding(Sharded):
        def configure_model(self):
            super().configure_model()
            self.model.load_state_dict(llama(ties).state_dict())

    watch_imports()
    assert_loads(None, loaded_on_meta(ties), ties)
    assert_loads(None, llama(ties, "meta"), ties, LoadsAfterSharding)


@check()
def samples_that_will_not_stack_are_run_apart():
    class Logs(driver.Module):
        def training_step(self, batch):
            self.log("loss", loss := self.loss(batch), sync_dist=True)
            return loss

        def validation_step(self, batch):
            self.log("validation", self.loss(batch), sync_dist=True)

        def val_dataloader(self):
            return driver.loader(self.job)

    apart.on_two_ranks(functools.partial(driver.train, kind=Logs), by_sample=True)
    apart_on_shards = apart.job(apart.rows(3, 4, 5, 6), batch_size=2, sharding="fsdp")
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        driver.train(apart_on_shards)


def main():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    results = {}
    for name, function in CHECKS.items():
        if os.environ.get("ONLY_CHECKS", "") in name:
            try:
                function()
                results[name] = ""
            except BaseException:
                results[name] = traceback.format_exc()
            Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
            dist.barrier()

    class Failing(Sharded):
        def training_step(self, batch):
            if dist.get_rank() == 1 and self.global_step == 1:
                raise ValueError("Only one rank has this error.")
            return super().training_step(batch)

    driver.train(job(CHUNKED, llama(), accumulate=2), Failing)


if __name__ == "__main__":
    main()
