"""A loss that a layer adds in the backward pass. The graphs of torch 2.3 do not show it."""

import torch

from tests.core.loss.test_accumulation import Loop, assert_left_alone, with_targets


class AddsASideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, side_loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream, upstream.new_ones(())


def test_a_router_that_adds_its_loss_in_the_backward_pass_is_left_alone():
    loop = Loop()
    loop.model.body.register_forward_hook(
        lambda _, args, out: AddsASideLoss.apply(out, out.square().mean())
    )
    assert_left_alone(loop, with_targets(2, 15), "adds a loss of its own")
