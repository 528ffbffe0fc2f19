"""A trainer that weights microbatches itself, after its adapter has passed the loss on."""

import pytest
from torch.testing import assert_close

from tests.core.loss.support import grads, own_loss, with_label_tokens
from tests.core.loss.test_accumulation import FIXED, Loop


def update(loop, counts, scales):
    """The adapter states equal loss scales, and the trainer applies ``scales``."""
    loop.model.zero_grad()
    batches = with_label_tokens(*counts)
    for index, ((ids, labels), scale) in enumerate(zip(batches, scales, strict=True), 1):
        loss = own_loss(loop.model(ids), labels)
        loss = loop.steps.before_backward(loss, share=1 / len(counts), last=index == len(counts))
        (loss * scale).backward()
        loop.steps.after_backward()
    loop.steps.after_update()
    return grads(loop.model), loop.as_one_batch(batches)


@pytest.mark.parametrize("mode", ["fix", "observe"])
@pytest.mark.parametrize("counts", [(2, 20), (5, 5, 20), (20, 2, 9)])
def test_they_are_not_weighted_twice(mode, counts):
    loop = Loop({"mode": mode})
    for each in ((7, 7), counts, counts[::-1]):
        assert_close(*update(loop, each, [n / sum(each) for n in each]), rtol=1e-6, atol=1e-9)
    assert loop.summary() == []


def test_a_gradient_scalers_factor_is_no_weight():
    loop = Loop()
    for counts, factor in (((7, 7), 1024), ((2, 20), 512)):
        actual, expected = update(loop, counts, [factor / 2] * 2)
        assert_close([g / factor for g in actual], list(expected), rtol=1e-6, atol=1e-9)
    assert loop.summary() == FIXED
