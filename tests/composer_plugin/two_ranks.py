"""The scenarios of test_two_ranks.py, on two gloo ranks.

FSDP runs through the shims ``cuda_is_the_cpu`` and ``make_gloo_average``.
"""

import warnings
from functools import partial, wraps

import pytest
import torch
from composer import Callback
from composer.utils import dist
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

import fixkit
from fixkit.testing import CHUNKED, Job, assert_same_weights, plain_loop, ranks, samples
from tests import apart
from tests.composer_plugin import driver, shims
from tests.composer_plugin.driver import loader, outcome_of
from tests.composer_plugin.scenarios import (
    in_units,
    logits_of,
    on_meta,
    right_logits,
    run_all,
    sharded,
)

SCENARIOS = {}
DDP = None


def scenario(*versions):
    """Register a scenario under each version of FSDP, or under DDP."""

    def register(function):
        for version in versions:
            name = f"{function.__name__}-{f'fsdp{version}' if version else 'ddp'}"
            SCENARIOS[name] = partial(function, version)
        return function

    return register


def saved(tied=False):
    """Return a config that names the weights of ``samples.llama``."""
    folder = f"weights-{tied}-{dist.get_global_rank()}"
    samples.llama(tie_word_embeddings=tied).save_pretrained(folder)
    return {**CHUNKED, "init": {"weights": folder}}


def at_random(module):
    for parameter in module.parameters(recurse=False):
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.1)


def conformance(check):
    def run(version):
        def train(job):
            job.save_to = job.save_to and f"{job.save_to}{version}"
            return driver.train(job, version)

        check(train, "ddp" if version is DDP else "fsdp")

    return wraps(check)(run)


for check in ranks.CHECKS:
    scenario(DDP, 2, 1)(conformance(check))


@scenario(2, 1)
def weights_load_into_a_meta_model(version):
    for tied in (False, True):
        normal = samples.llama(tie_word_embeddings=tied)
        model = on_meta(tied)
        with pytest.warns(UserWarning, match="no-op"):
            assert not model.load_state_dict(normal.state_dict()).missing_keys
        assert not torch.allclose(
            logits_of(sharded(model, version)), right_logits(normal), atol=0.1
        )

        initialised = []
        trainer = sharded(on_meta(tied, initialised.append), version, saved(tied))
        assert initialised, "The model was to stay on the meta device until it is sharded."
        assert_close(logits_of(trainer), right_logits(normal))
        trainer.fit(train_dataloader=loader(), duration="2ba")
        fixed = outcome_of(trainer)
        assert_same_weights(fixed, plain_loop(Job(model=normal, steps=2), ranks=2))
        assert fixed.statuses("init") == {"fixed"}
        assert not fixed.messages("warning"), fixed.report


@scenario(2, 1)
def metrics_are_unchanged(version):
    found = []
    for config in (None, CHUNKED):
        trainer = sharded(in_units(samples.llama()), version, config)
        rows = samples.rows(targets=[9])
        trainer.fit(train_dataloader=loader(rows), eval_dataloader=loader(), duration="1ep")
        found.append((trainer.state.train_metric_values, trainer.state.eval_metric_values))
    assert all(len(values) == 2 for values in found[0])
    assert_close(found[1], found[0], rtol=1e-5, atol=1e-5)
    assert not outcome_of(trainer).messages("warning")


@scenario(2, 1)
def a_load_that_did_nothing_stops_the_run(version):
    nothing_to_resume = {"autoresume": True, "save_folder": f"empty{version}"}
    for model, arguments in ((on_meta(), nothing_to_resume), (on_meta(False, at_random), {})):
        with warnings.catch_warnings():
            warnings.simplefilter("default")  # As in a script.
            model.load_state_dict(samples.llama().state_dict())
        trainer = sharded(model, version, CHUNKED, **arguments)
        with pytest.raises(fixkit.FixkitError, match=r"init\.weights"):
            trainer.fit(train_dataloader=loader(), duration="1ba")
        assert trainer.state.timestamp.batch.value == 0
        report = trainer.state.algorithms[0].report
        assert [f.fix for f in report.findings if f.status == "stopped"] == ["init"]


@scenario(2, 1)
def training_from_scratch_is_allowed(version):
    trainer = sharded(on_meta(initialiser=at_random), version, CHUNKED)
    clone = samples.llama()
    clone.load_state_dict(driver.weights_of(trainer))
    trainer.fit(train_dataloader=loader(), duration="2ba")
    assert_same_weights(outcome_of(trainer), plain_loop(Job(model=clone, steps=2), ranks=2))


@scenario(2, 1)
def a_resumed_run_keeps_its_weights(version):
    options = {"state_dict_type": "sharded"}
    settings = {"autoresume": True, "save_folder": f"resumed{version}", "save_interval": "2ba"}
    for steps, config in ((2, saved()), (4, saved()), (6, CHUNKED)):
        more = {"train_dataloader": loader(), "max_duration": f"{steps}ba"}
        trainer = sharded(on_meta(), version, config, options, **settings, **more)
        assert trainer.state.timestamp.batch.value == steps - 2
        trainer.fit()
        assert_same_weights(outcome_of(trainer), plain_loop(Job(steps=steps), ranks=2))
        trainer.close()


def mixed():
    """llm-foundry's ``init_device: mixed``: only rank 0 is not on the meta device."""
    return in_units(samples.llama(seed=1)) if dist.get_global_rank() == 0 else on_meta()


@scenario(2, 1)
def rank_0_may_be_the_only_one_off_meta(version):
    options = {"sync_module_states": True} if version == 1 else {}
    for config, seed in ((saved(), 0), (CHUNKED, 1)):
        trainer = sharded(mixed(), version, config, options)
        trainer.fit(train_dataloader=loader(), duration="1ba")
        fixed = outcome_of(trainer)
        assert_same_weights(fixed, plain_loop(Job(model=samples.llama(seed), steps=1), ranks=2))
        assert not fixed.messages("warning"), fixed.report


@scenario(2, 1)
def a_checkpoint_that_only_rank_0_reads_is_kept(version):
    """Composer then shards after the checkpoint is read, not before."""
    first = driver.train(Job(CHUNKED, steps=2, save_to=f"whole{version}"))
    options = {"load_monolith_rank0_only": True, "state_dict_type": "full"}
    options.update({"sync_module_states": True} if version == 1 else {})
    resume = {"load_path": first.checkpoint, "load_weights_only": True}
    trainer = sharded(mixed(), version, saved(), options, **resume)
    trainer.fit(train_dataloader=loader(samples.rows()[:8]), duration="1ba")
    assert_same_weights(outcome_of(trainer), plain_loop(Job(steps=3), ranks=2))


@scenario(2, 1)
def an_error_on_one_rank_ends_both(version):
    config = saved() if dist.get_global_rank() == 0 else {**CHUNKED, "init": {"weights": "./lost"}}
    with pytest.raises(fixkit.FixkitError, match="lost"):
        sharded(on_meta(), version, config)


@scenario(1, DDP)
def one_rank_runs_out_of_memory(version):
    """More shims: ``PosingAsGPU``, and a callback that raises CUDA's error."""

    class RunsOut(Callback):
        count = 0

        def after_forward(self, state, logger):
            self.count += 1  # At a size of 4, twice at 2, and from then on at 1.
            if dist.get_global_rank() == 1 and self.count in (1, 3):
                raise RuntimeError("CUDA out of memory")

    fixed = driver.train(
        Job(CHUNKED, steps=4, sharding="ddp" if version is DDP else "fsdp"),
        version,
        device=shims.PosingAsGPU(),
        precision="fp32",
        device_train_microbatch_size="auto",
        callbacks=[runs_out := RunsOut()],
    )
    assert runs_out.count == 3 + 4 * 4
    assert_same_weights(fixed, plain_loop(Job(steps=4), ranks=2))
    assert not fixed.messages("warning"), fixed.report


@scenario(DDP)
def ranks_may_have_different_numbers_of_microbatches(version):
    rows = samples.rows(6)
    own = rows[:2] if dist.get_global_rank() == 0 else rows[2:]
    sampler = DistributedSampler(own, num_replicas=1, rank=0, shuffle=False)
    batches = DataLoader(own, len(own), sampler=sampler, collate_fn=samples.stack)
    fixed = driver.train(Job(CHUNKED, batch_size=2, steps=2), train_dataloader=batches)
    assert_same_weights(fixed, plain_loop(Job(rows=rows, batch_size=6, steps=2)))


@scenario(DDP)
def samples_that_will_not_stack_are_run_apart(version):
    apart.on_two_ranks(driver.train, by_sample=True)


@scenario(2)
def a_sharded_model_cannot_run_samples_apart(version):
    with pytest.raises(fixkit.FixkitError, match=r"collate\.fill"):
        driver.train(apart.job(apart.rows(3, 4, 5, 6), batch_size=2, sharding="fsdp"))


if __name__ == "__main__":
    dist.initialize_dist("cpu", timeout=60)
    run_all(SCENARIOS)
