"""Lightning's ways to accumulate gradients, against the update of one large batch."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from fixkit import Steps
from fixkit.testing import CHUNKED, Job, Outcome, assert_same_weights, differ, plain_loop, samples
from tests.lightning_plugin import driver


def large_batches(*updates):
    """Train on each list of sample indices as one batch."""
    job = Job()
    optimizer = job.make_optimizer(job.model.parameters())
    for indices in updates:
        optimizer.zero_grad()
        job.model(**samples.stack([job.rows[index] for index in indices])).loss.backward()
        optimizer.step()
    return Outcome([], job.model.state_dict())


def check(right, accumulate=3, steps=3, data=None, **more):
    def train(config):
        job = Job(config, batch_size=2, accumulate=accumulate, steps=steps)
        return driver.train(job, data=data, **more)

    assert differ(train(None), right)
    assert_same_weights(fixed := train(CHUNKED), right)
    assert not fixed.messages("warning")


def test_limit_train_batches_cuts_an_accumulation_short():
    check(large_batches(range(6), range(6, 10), range(6)), limit_train_batches=5)


def test_iterable_data_ends_in_a_short_accumulation():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples.rows(10))

    data = DataLoader(Stream(), 2, collate_fn=samples.stack)
    check(large_batches(range(6), range(6, 10), range(6)), data=data)


def test_a_schedule_of_accumulation_steps():
    right = large_batches(range(8), range(8, 16), range(6), range(6, 12), range(12, 16))
    check(right, 1, 5, callbacks=[GradientAccumulationScheduler({0: 4, 1: 3})])


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_step_that_returns_none(skipped):
    class Skipping(driver.Module):
        def training_step(self, batch, index):
            return None if index == skipped else {"loss": self.loss(batch), "other": 1}

    kept = [index for index in range(6) if index // 2 != skipped]
    check(large_batches(kept, range(6, 12)), steps=2, kind=Skipping)


def test_an_accumulation_that_is_abandoned_does_not_count():
    class Leaving(driver.Module):
        def on_train_batch_start(self, batch, index):
            return -1 if index == 5 else None

    check(large_batches(range(6), range(6)), steps=2, kind=Leaving)


def test_callbacks_see_the_unweighted_loss_and_the_final_gradients_under_a_scaler():
    class Watcher(L.Callback):
        def __init__(self):
            self.losses = []

        def on_after_backward(self, trainer, module):
            self.gradient = module.model.lm_head.weight.grad / 1024

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.losses.append(outputs["loss"])

    unpatched, fixed, whole = Watcher(), Watcher(), Watcher()
    for config, watcher, size in ((None, unpatched, 1), (CHUNKED, fixed, 1), (None, whole, 4)):
        job = Job(config, batch_size=size, accumulate=4 // size, steps=1, scaler=True)
        driver.train(job, callbacks=[watcher])
    assert_close(fixed.losses, unpatched.losses, rtol=1e-3, atol=0)
    errors = [
        (one.gradient - whole.gradient).norm() / whole.gradient.norm() for one in (unpatched, fixed)
    ]
    assert errors[1] < 2e-3 < 0.3 < errors[0]


class Manual(driver.Module):
    def __init__(self, job):
        super().__init__(job)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch) / 2)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_manual_optimisation_keeps_its_gradients_and_is_warned():
    unpatched, fixed = (driver.train(Job(c, batch_size=2), Manual) for c in (None, CHUNKED))
    assert_same_weights(fixed, unpatched)
    assert driver.warned_of(fixed.report) == {driver.UNWEIGHTED}
    assert fixed.statuses("health") == {"not_needed"}


def test_the_steps_of_a_bare_optimizer_are_checked(monkeypatch):
    updates, after_update = [], Steps.after_update
    monkeypatch.setattr(Steps, "after_update", lambda steps: updates.append(after_update(steps)))

    class Bare(Manual):
        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            self.optimizers(use_pl_optimizer=False).step()

    outcome = driver.train(Job(CHUNKED), Bare, max_epochs=1)
    assert not outcome.messages("warning")
    assert outcome.statuses("health") == {"not_needed"}
    assert len(updates) == len(driver.loader(Job()))


class Searching(driver.Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


def test_a_closure_that_repeats_the_last_microbatch_is_left_alone():
    def job(config):
        return Job(config, rows=samples.rows(targets=[9]), accumulate=2, steps=2)

    unpatched, fixed = (
        driver.train(job(config), Searching) for config in (None, {"report": False})
    )
    assert_same_weights(fixed, unpatched)
    assert not fixed.messages("warning")  # The counts are equal.


def test_an_optimizer_that_runs_its_closure_many_times():
    unpatched, fixed = (driver.train(Job(c, steps=1), Searching) for c in (None, {"report": False}))
    assert_same_weights(fixed, unpatched)
    assert not fixed.messages("warning")


@pytest.mark.parametrize("keeps", [False, True])
def test_a_module_that_clears_its_own_gradients(keeps):
    class Clearing(driver.Module):
        def optimizer_zero_grad(self, epoch, index, optimizer):
            if not keeps:
                optimizer.zero_grad(set_to_none=False)

    def job(config):  # Only the second update is uneven.
        rows = samples.rows(8, targets=[9, 9, 9, 9, 2, 2, 20, 20])
        return Job(config, rows=rows, batch_size=2, accumulate=2, steps=2)

    fixed = driver.train(job(CHUNKED), Clearing)
    right = driver.train(job(None), Clearing) if keeps else plain_loop(job(None))
    assert_same_weights(fixed, right)
    assert (driver.UNWEIGHTED in driver.warned_of(fixed.report)) == keeps
