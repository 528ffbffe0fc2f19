"""An auxiliary loss that a layer adds in the backward pass. torch 2.3's graphs do not show it."""

import torch

from fixkit.fixes.loss.token_counts import SkipReason
from tests.core.loss.support import with_label_tokens
from tests.core.loss.test_accumulation import Loop, assert_left_alone


class AddsAuxLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, aux_loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, grad_output):
        return grad_output, grad_output.new_ones(())


def test_a_router_that_adds_its_loss_in_the_backward_pass_is_left_alone():
    loop = Loop()
    loop.model.body.register_forward_hook(
        lambda _, args, out: AddsAuxLoss.apply(out, out.square().mean())
    )
    assert_left_alone(loop, with_label_tokens(2, 15), SkipReason.AUX_LOSS)
