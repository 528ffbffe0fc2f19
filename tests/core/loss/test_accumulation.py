"""Token weighting in a plain loop that calls the steps as an adapter does."""

import pytest
import torch
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import TinyLM, batch, grads, own_loss


class Loop:
    def __init__(self, **facts):
        torch.manual_seed(0)
        self.model = TinyLM().double()
        self.session = fixkit.Session({"report": False, "health": False})
        self.steps = self.session.watch_steps(self.session.describe(self.model, **facts))

    def window(self, batches, losses=None, share=None, steps=True):
        self.model.zero_grad()
        share = share or 1 / len(batches)
        for index, (ids, labels) in enumerate(batches):
            loss = (losses[index] if losses else own_loss)(self.model(ids), labels)
            if steps:
                loss = self.steps.before_backward(loss, share=share, last=index + 1 == len(batches))
            (loss * share).backward()
            self.steps.after_backward()
        self.steps.after_update()
        return grads(self.model)

    def as_one(self, batches):
        return self.window([tuple(map(torch.cat, zip(*batches, strict=True)))], steps=False)

    def statuses(self):
        return {f.status for f in self.session.report.findings if f.fix == "loss"}


def with_targets(*counts):
    batches = [batch(seed) for seed in range(len(counts))]
    for (ids, labels), count in zip(batches, counts, strict=True):
        labels.copy_(ids).view(-1)[count:] = -100
    return batches


def mixed(logits, labels):
    return own_loss(logits, labels) + logits.square().mean()


def test_windows_of_any_shape_in_a_row_give_the_gradient_of_one_batch():
    loop = Loop()
    for counts in [(2, 5, 9, 20), (1, 21, 21, 21), (0, 3), (21, 0, 0, 1), (7,)]:
        batches = with_targets(*counts)
        assert_close(loop.window(batches, share=1 / 4), loop.as_one(batches), rtol=1e-6, atol=1e-9)
    assert loop.statuses() == {"fixed"}


def test_alike_microbatches_are_left_bit_for_bit():
    loop, batches = Loop(), with_targets(7, 7, 7)
    assert_close(loop.window(batches), loop.window(batches, steps=False), rtol=0, atol=0)
    assert not loop.statuses()


def test_a_window_with_no_target_has_zero_gradients_and_a_zero_loss():
    loop = Loop()
    assert not any(grad.any() for grad in loop.window(with_targets(0, 0)))
    ids, labels = with_targets(0)[0]
    assert loop.steps.before_backward(own_loss(loop.model(ids), labels), share=0.5, last=False) == 0


@pytest.mark.parametrize("losses", [(mixed, own_loss), (own_loss, mixed)])
def test_a_loss_that_is_mixed_at_times_is_left_alone_for_good(losses):
    loop, batches = Loop(), with_targets(2, 15)
    for each in (losses, None):
        stock = loop.window(batches, each, steps=False)
        assert_close(loop.window(batches, each), stock, rtol=0, atol=0)
    assert loop.statuses() == {"warning"}


def test_an_abandoned_window_leaves_no_count_behind():
    loop, batches = Loop(), with_targets(2, 15)
    ids, labels = batch()
    loop.steps.before_backward(own_loss(loop.model(ids), labels), share=0.5, last=False)
    loop.steps.begin_window()
    assert_close(loop.window(batches), loop.as_one(batches), rtol=1e-6, atol=1e-9)


def test_under_deepspeed_it_only_warns():
    loop, batches = Loop(sharding="deepspeed"), with_targets(2, 15)
    assert_close(loop.window(batches), loop.window(batches, steps=False), rtol=0, atol=0)
    assert loop.statuses() == {"warning"}


@pytest.mark.parametrize(("passes", "statuses"), [(1, set()), (2, {"warning"})])
def test_a_script_s_own_accumulation_is_named_and_not_changed(passes, statuses):
    loop = Loop()
    for _ in range(2):
        for ids, labels in with_targets(2, 15)[:passes]:
            loss = own_loss(loop.model(ids), labels)
            assert loop.steps.before_backward(loss, share=None) is loss
            loss.backward()
            loop.steps.after_backward()
        loop.steps.after_update()
    assert loop.statuses() == statuses
