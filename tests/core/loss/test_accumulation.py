"""Token-weighted gradient accumulation, in a plain loop that calls ``Steps`` as an adapter does."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from fixkit.common import token_mean
from fixkit.fixes.loss.token_counts import SkipReason
from tests.core.loss.support import (
    TinyLM,
    batch,
    fix,
    grads,
    loss_findings,
    own_loss,
    summary,
    with_label_tokens,
)

FIXED = [("fixed", "loss.weigh_by_tokens", "accumulation fixed")]
WARNED = [("warning", "loss.weigh_by_tokens", "accumulation warning")]
LEFT = [("not_needed", "loss.weigh_by_tokens", "accumulation")]
FORCED = {"loss": {"weigh_by_tokens": True}}


class Loop:
    def __init__(self, config=None, **facts):
        torch.manual_seed(0)
        self.model = TinyLM().double()
        self.session = fixkit.Session({"report": False, "health": False, **(config or {})})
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
    for some in (losses, None):
        unpatched = loop.update(batches, some, weighted=False)
        assert_close(loop.update(batches, some), unpatched, rtol=0, atol=0)
    assert loop.summary() == LEFT


def sample_means(logits, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses.sum(1) / (labels >= 0).sum(1)).mean()


def two_classes(logits, labels):
    return own_loss(logits[..., :2], labels.clamp(max=1))


def assert_left_alone(loop, batches, reason, **options):
    unpatched = loop.update(batches, weighted=False, **options)
    assert_close(loop.update(batches, **options), unpatched, rtol=0, atol=0)
    assert loop.summary() == (WARNED if reason.is_obstacle else LEFT)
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


@pytest.mark.parametrize("place", [0, -1])
def test_a_change_to_any_one_gradient_between_microbatches_is_left_alone(place):
    loop = Loop()
    parameter = list(loop.model.parameters())[place]

    def decay():
        parameter.grad.add_(parameter.detach(), alpha=0.1)

    assert_left_alone(loop, with_label_tokens(1, 21, 21), SkipReason.GRADS_CHANGED, between=decay)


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
    assert loop.summary() == FIXED + WARNED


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


@pytest.mark.parametrize(
    ("counts", "step", "expected"),
    [
        ((2,), own_loss, []),
        ((2, 15), lambda z, y: own_loss(z, y) / 2, WARNED),
        ((9, 9), own_loss, []),
        ((2, 15), mixed, []),
        ((2, 15), lambda z, y: own_loss(z, y) * (y >= 0).sum() / 17, []),
    ],
    ids=["one pass", "uneven", "even", "another loss", "weighted by the script"],
)
def test_a_script_s_own_accumulation_is_not_changed(counts, step, expected):
    loop = Loop()
    for _ in range(2):
        for ids, labels in with_label_tokens(*counts):
            loss = step(loop.model(ids), labels)
            assert loop.steps.before_backward(loss, share=None) is loss
            loss.backward()
            loop.steps.after_backward()
        loop.steps.after_update()
    assert loop.summary() == expected


def single_samples(*counts):
    return [(ids[:1], labels[:1]) for ids, labels in with_label_tokens(*counts)]


def each(logits, labels):
    return [F.cross_entropy(z, y) for z, y in zip(logits, labels, strict=True)]


def per_token(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")


def weighted_samples(logits, labels):
    weights = 2.5 * (labels >= 0)
    return (per_token(logits, labels) * weights).sum() / weights.sum()


TOKEN_MEANS = {
    "flat": own_loss,
    "transposed": lambda z, y: F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:]),
    "smoothed": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1),
    "class weights": lambda z, y: F.cross_entropy(z.mT, y, torch.linspace(1, 2, 37).double()),
    "sum over count": lambda z, y: per_token(z, y).sum() / (y >= 0).sum(),
    "selected": lambda z, y: per_token(z, y).float()[y >= 0].mean(),
    "mean of a scalar": lambda z, y: own_loss(z, y).mean(),
}
UNPROVED = {
    "a loop": lambda z, y: sum(each(z, y)) / len(z),
    "a loop without division": lambda z, y: sum(each(z, y)),
    "a loop over slices": lambda z, y: sum(own_loss(z[i : i + 1], y[i : i + 1]) for i in [0]),
    "a loop that starts with a loss": lambda z, y: functools.reduce(torch.add, each(z, y)),
    "the first sample": lambda z, y: F.cross_entropy(z[0], y[0]),
    "squeezed": lambda z, y: F.cross_entropy(z.squeeze(0), y.squeeze(0)),
    "normalised masks": lambda z, y: (per_token(z, y) * (1 / (y >= 0).sum(1, True))).sum() / len(z),
    "a weight of one": lambda z, y: (own_loss(z, y) * torch.ones(len(z))).mean(),
    "weights that cancel": weighted_samples,
}
OTHERS = {
    "stacked": lambda z, y: torch.stack(each(z, y)).mean(),
    "a mean for each sample": sample_means,
    "a factor": lambda z, y: 0.5 * own_loss(z, y),
    "a sum": lambda z, y: per_token(z, y).sum(),
}


def loop_for(chunked, config=None):
    loop = Loop(config)
    if chunked:
        fix(loop.model)
    return loop


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", TOKEN_MEANS)
def test_a_mean_that_is_returned_as_it_is_needs_no_larger_batch(name, chunked):
    loop, batches, losses = loop_for(chunked), single_samples(2, 7, 3), [TOKEN_MEANS[name]] * 3
    whole = [tuple(map(torch.cat, zip(*batches, strict=True)))]
    right = loop.update(whole, losses, weighted=False)
    assert_close(loop.update(batches, losses), right, rtol=1e-6, atol=1e-8)
    assert [found.effect for found in loss_findings(loop.session.report)] == ["changed_result"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", [*UNPROVED, *OTHERS])
def test_what_may_be_a_mean_over_samples_is_left_alone(name, chunked):
    loop, losses = loop_for(chunked), [{**UNPROVED, **OTHERS}[name]] * 3
    for counts in ((4, 4, 4), (2, 7, 3)):
        assert loop.summary() in ([], LEFT)
        unpatched = loop.update(single_samples(*counts), losses, weighted=False)
        assert_close(loop.update(single_samples(*counts), losses), unpatched, rtol=0, atol=0)
    assert loop.summary() == (WARNED if name in UNPROVED else LEFT)


def test_the_key_stands_in_for_the_proof():
    loop, batches = Loop(FORCED), single_samples(2, 7)
    found = loop.update(batches, [UNPROVED["a loop"]] * 2)
    assert_close(found, loop.as_one_batch(batches), rtol=1e-6, atol=1e-9)
    assert loop.summary() == FIXED


@pytest.mark.parametrize("chunked", [False, True])
def test_a_mean_over_several_samples_proves_it_for_a_later_batch_of_one(chunked):
    loop, batches = loop_for(chunked), [*with_label_tokens(15), *single_samples(2)]
    found = loop.update(batches, [lambda z, y: 0 + 1.0 * own_loss(z, y)] * 2)
    assert_close(found, loop.as_one_batch(batches), rtol=1e-6, atol=1e-9)
    assert loop.summary() == FIXED


def test_samples_means_that_happen_to_be_over_equal_counts_prove_nothing():
    def normalised(logits, labels):
        return (per_token(logits, labels) * (1 / (labels >= 0).sum(1, True))).sum() / len(logits)

    batches = with_label_tokens(21, 21)
    batches[0][1][:, 2:] = -100
    assert_left_alone(Loop(), batches, SkipReason.UNPROVED, losses=[normalised] * 2)


def test_a_short_update_with_equal_counts_is_left_alone():
    loop, batches = Loop(), with_label_tokens(7, 7)
    unpatched = loop.update(batches, loss_scale=1 / 4, weighted=False)
    assert_close(loop.update(batches, loss_scale=1 / 4), unpatched, rtol=0, atol=0)
    assert not loop.summary()


def test_means_that_are_summed_are_averaged_and_the_factor_is_stated():
    loop, batches = Loop(), with_label_tokens(7, 7, 7)
    found = loop.update(batches, loss_scale=1)
    assert_close(found, loop.as_one_batch(batches), rtol=1e-6, atol=1e-9)
    assert loop.summary() == FIXED
    assert "1/3" in str(loop.session.report)


@pytest.mark.parametrize("forced", [{}, FORCED])
@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_the_other_modes_change_nothing_and_warn_only_of_a_difference(mode, forced):
    loop = Loop({"mode": mode, **forced})
    for counts, expected in (((7, 7), []), ((2, 0, 15), WARNED)):
        unpatched = loop.update(with_label_tokens(*counts), weighted=False)
        assert_close(loop.update(with_label_tokens(*counts)), unpatched, rtol=0, atol=0)
        assert loop.summary() == expected


@pytest.mark.parametrize("config", [None, FORCED])
def test_a_setting_of_the_trainer_outranks_all_but_the_key(config):
    loop, batches = Loop(config, own_weighting="a flag"), with_label_tokens(2, 15)
    right = loop.as_one_batch(batches) if config else loop.update(batches, weighted=False)
    assert_close(loop.update(batches), right, rtol=1e-6, atol=1e-9)
    assert loop.summary() == (FIXED if config else LEFT)


def test_a_fault_in_reading_the_loss_leaves_the_run_as_it_was(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr(token_mean, "_source_of_tokens", None)
    loop, batches = Loop(), with_label_tokens(2, 15)
    assert_close(loop.update(batches), loop.update(batches, weighted=False), rtol=0, atol=0)
    assert loop.summary() == [("warning", "loss", "fault: token weighting")]
