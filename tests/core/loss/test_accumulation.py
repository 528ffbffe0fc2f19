"""Token weighting in a plain loop that calls the steps as an adapter does."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import TinyLM, batch, fix, grads, own_loss


class Loop:
    def __init__(self, **facts):
        torch.manual_seed(0)
        self.model = TinyLM().double()
        self.session = fixkit.Session({"report": False, "health": False})
        self.steps = self.session.watch_steps(self.session.describe(self.model, **facts))

    def window(self, batches, losses=None, share=None, steps=True, between=None):
        self.model.zero_grad()
        share = share or 1 / len(batches)
        for index, (ids, labels) in enumerate(batches):
            loss = (losses[index] if losses else own_loss)(self.model(ids), labels)
            if steps:
                loss = self.steps.before_backward(loss, share=share, last=index + 1 == len(batches))
            (loss * share).backward()
            self.steps.after_backward()
            if between:
                between()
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


def sample_means(logits, labels):
    rows = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (rows.sum(1) / (labels >= 0).sum(1)).mean()


def two_classes(logits, labels):
    return own_loss(logits[..., :2], labels.clamp(max=1))


def assert_left_alone(loop, batches, cause, **options):
    stock = loop.window(batches, steps=False, **options)
    assert_close(loop.window(batches, **options), stock, rtol=0, atol=0)
    assert loop.statuses() == {"warning"}
    assert cause in str(loop.session.report)


def test_a_mean_of_samples_means_is_left_alone_with_one_sample_in_a_microbatch():
    batches = [(ids[:1], labels[:1]) for ids, labels in with_targets(2, 7)]
    assert_left_alone(Loop(), batches, "not a plain mean", losses=[sample_means] * 2)


def test_tasks_that_take_turns_are_left_alone():
    losses = [two_classes, own_loss]
    assert_left_alone(Loop(), with_targets(2, 15), "numbers of classes", losses=losses)


def test_clipping_after_each_microbatch_is_left_alone():
    loop = Loop()

    def clip():
        torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 3)

    assert_left_alone(loop, with_targets(1, 21, 21), "clipped, cleared or used", between=clip)


def test_an_optimizer_that_steps_in_the_backward_pass_is_left_alone():
    loop, used = Loop(), []

    def use(parameter):
        used.append(parameter.grad)
        parameter.grad = None

    for parameter in loop.model.parameters():
        parameter.register_post_accumulate_grad_hook(use)
    for steps in (False, True):
        loop.window(with_targets(1, 21), steps=steps)
    assert_close(used[len(used) // 2 :], used[: len(used) // 2], rtol=0, atol=0)
    assert loop.statuses() == {"warning"}


def test_a_mixed_loss_late_in_a_window_leaves_no_inflated_gradient():
    loop, batches = Loop(), with_targets(1, 21, 5)
    plain, last = loop.as_one(batches[:2]), loop.window(batches[2:], [mixed], steps=False)
    expected = [(2 * one + other) / 3 for one, other in zip(plain, last, strict=True)]
    assert_close(loop.window(batches, [own_loss, own_loss, mixed]), expected, rtol=1e-6, atol=1e-9)


def test_a_tensor_outside_the_model_and_its_optimizers_is_rescaled_too():
    loop, batches = Loop(), with_targets(2, 15)
    bias = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    loop.model.body.register_forward_hook(lambda _, args, out: out + bias)
    loop.window(batches)
    assert_close(bias.grad, loop.model.body.bias.grad)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_sum_over_a_count_of_zero_adds_nothing(chunked):
    def by_hand(logits, labels):
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / (labels >= 0).sum()

    loop, batches = Loop(), with_targets(0, 15, 0, 2)
    right = loop.as_one(batches)
    if chunked:
        fix(loop.model)
    assert_close(loop.window(batches, [by_hand] * 4), right, rtol=1e-6, atol=1e-9)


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
