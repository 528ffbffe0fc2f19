"""Token-weighted gradient accumulation, in a plain loop that calls ``Steps`` as an adapter does."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from fixkit.fixes.loss.grad_accumulation import SkipReason
from tests.core.loss.support import TinyLM, batch, fix, grads, own_loss, summary, with_label_tokens

FIXED = [("fixed", "loss.weigh_by_tokens", "accumulation fixed")]
WARNED = [("warning", "loss.weigh_by_tokens", "accumulation warning")]


class Loop:
    def __init__(self, **facts):
        torch.manual_seed(0)
        self.model = TinyLM().double()
        self.session = fixkit.Session({"report": False, "health": False})
        self.steps = self.session.watch_steps(self.session.describe(self.model, **facts))

    def update(self, batches, losses=None, loss_scale=None, weighted=True, between=None):
        self.model.zero_grad()
        loss_scale = loss_scale or 1 / len(batches)
        for index, (ids, labels) in enumerate(batches):
            loss = (losses[index] if losses else own_loss)(self.model(ids), labels)
            if weighted:
                loss = self.steps.before_backward(
                    loss, share=loss_scale, last=index + 1 == len(batches)
                )
            (loss * loss_scale).backward()
            self.steps.after_backward()
            if between:
                between()
        self.steps.after_update()
        return grads(self.model)

    def as_one_batch(self, batches):
        return self.update([tuple(map(torch.cat, zip(*batches, strict=True)))], weighted=False)

    def summary(self):
        return summary(self.session.report)


def mixed(logits, labels):
    return own_loss(logits, labels) + logits.square().mean()


def test_successive_updates_of_any_shape_give_the_gradient_of_one_batch():
    loop = Loop()
    for counts in [(2, 5, 9, 20), (1, 21, 21, 21), (0, 3), (21, 0, 0, 1), (7,)]:
        batches = with_label_tokens(*counts)
        assert_close(
            loop.update(batches, loss_scale=1 / 4), loop.as_one_batch(batches), rtol=1e-6, atol=1e-9
        )
    assert loop.summary() == FIXED


def test_microbatches_with_equal_counts_are_left_bit_for_bit():
    loop, batches = Loop(), with_label_tokens(7, 7, 7)
    assert_close(loop.update(batches), loop.update(batches, weighted=False), rtol=0, atol=0)
    assert not loop.summary()


def test_an_update_with_no_label_token_has_zero_gradients_and_a_zero_loss():
    loop = Loop()
    assert not any(grad.any() for grad in loop.update(with_label_tokens(0, 0)))
    ids, labels = with_label_tokens(0)[0]
    assert loop.steps.before_backward(own_loss(loop.model(ids), labels), share=0.5, last=False) == 0


@pytest.mark.parametrize("losses", [(mixed, own_loss), (own_loss, mixed)])
def test_a_loss_that_is_mixed_at_times_is_left_alone_for_good(losses):
    loop, batches = Loop(), with_label_tokens(2, 15)
    for each in (losses, None):
        unpatched = loop.update(batches, each, weighted=False)
        assert_close(loop.update(batches, each), unpatched, rtol=0, atol=0)
    assert loop.summary() == WARNED


def sample_means(logits, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / (labels >= 0).sum(1)).mean()


def two_classes(logits, labels):
    return own_loss(logits[..., :2], labels.clamp(max=1))


def assert_left_alone(loop, batches, reason, **options):
    unpatched = loop.update(batches, weighted=False, **options)
    assert_close(loop.update(batches, **options), unpatched, rtol=0, atol=0)
    assert loop.summary() == WARNED
    assert reason.value in str(loop.session.report)


def test_a_mean_of_samples_means_is_left_alone_with_one_sample_in_a_microbatch():
    batches = [(ids[:1], labels[:1]) for ids, labels in with_label_tokens(2, 7)]
    assert_left_alone(Loop(), batches, SkipReason.OTHER_LOSS, losses=[sample_means] * 2)


def test_tasks_that_take_turns_are_left_alone():
    losses = [two_classes, own_loss]
    assert_left_alone(Loop(), with_label_tokens(2, 15), SkipReason.SEVERAL_TASKS, losses=losses)


def test_clipping_after_each_microbatch_is_left_alone():
    loop = Loop()

    def clip():
        torch.nn.utils.clip_grad_norm_(loop.model.parameters(), 3)

    assert_left_alone(loop, with_label_tokens(1, 21, 21), SkipReason.GRADS_CHANGED, between=clip)


def test_an_optimizer_that_steps_in_the_backward_pass_is_left_alone():
    loop, used = Loop(), []

    def use(parameter):
        used.append(parameter.grad)
        parameter.grad = None

    for parameter in loop.model.parameters():
        parameter.register_post_accumulate_grad_hook(use)
    for weighted in (False, True):
        loop.update(with_label_tokens(1, 21), weighted=weighted)
    assert_close(used[len(used) // 2 :], used[: len(used) // 2], rtol=0, atol=0)
    assert loop.summary() == WARNED


def test_a_mixed_loss_late_in_an_update_leaves_no_inflated_gradient():
    loop, batches = Loop(), with_label_tokens(1, 21, 5)
    plain, last = loop.as_one_batch(batches[:2]), loop.update(batches[2:], [mixed], weighted=False)
    expected = [(2 * one + other) / 3 for one, other in zip(plain, last, strict=True)]
    assert_close(loop.update(batches, [own_loss, own_loss, mixed]), expected, rtol=1e-6, atol=1e-9)


def test_a_tensor_outside_the_model_and_its_optimizers_is_rescaled_too():
    loop, batches = Loop(), with_label_tokens(2, 15)
    bias = torch.zeros(8, dtype=torch.float64, requires_grad=True)
    loop.model.body.register_forward_hook(lambda _, args, out: out + bias)
    loop.update(batches)
    assert_close(bias.grad, loop.model.body.bias.grad)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_sum_over_a_count_of_zero_adds_nothing(chunked):
    def by_hand(logits, labels):
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / (labels >= 0).sum()

    loop, batches = Loop(), with_label_tokens(0, 15, 0, 2)
    right = loop.as_one_batch(batches)
    if chunked:
        fix(loop.model)
    assert_close(loop.update(batches, [by_hand] * 4), right, rtol=1e-6, atol=1e-9)


def test_an_abandoned_update_leaves_no_count_behind():
    loop, batches = Loop(), with_label_tokens(2, 15)
    ids, labels = batch()
    loop.steps.before_backward(own_loss(loop.model(ids), labels), share=0.5, last=False)
    loop.steps.begin_window()
    assert_close(loop.update(batches), loop.as_one_batch(batches), rtol=1e-6, atol=1e-9)


def test_under_deepspeed_it_only_warns():
    loop, batches = Loop(sharding="deepspeed"), with_label_tokens(2, 15)
    assert_close(loop.update(batches), loop.update(batches, weighted=False), rtol=0, atol=0)
    assert loop.summary() == WARNED


@pytest.mark.parametrize(("passes", "expected"), [(1, []), (2, WARNED)])
def test_a_script_s_own_accumulation_is_named_and_not_changed(passes, expected):
    loop = Loop()
    for _ in range(2):
        for ids, labels in with_label_tokens(2, 15)[:passes]:
            loss = own_loss(loop.model(ids), labels)
            assert loop.steps.before_backward(loss, share=None) is loss
            loss.backward()
            loop.steps.after_backward()
        loop.steps.after_update()
    assert loop.summary() == expected
