"""Lightning: where training_step returns a mean cross-entropy, weight it by its label tokens.

The gradients are kept as a running mean over the update's tokens, so no batch is read ahead.

Left to fixkit: class weights, a mean that is written out or fused, manual optimisation, Fabric.
"""

from unittest import mock

import torch
from lightning.pytorch.strategies import Strategy

unpatched = Strategy.training_step


class CountTokens(torch.overrides.TorchFunctionMode):
    mean = count = None  # Of the last cross-entropy, whatever the step has shifted or ignored.

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_mean = func is torch.nn.functional.cross_entropy and kwargs["reduction"] == "mean"
        if is_mean and kwargs["weight"] is None and not args[1].is_floating_point():
            self.mean, self.count = result, args[1].ne(kwargs["ignore_index"]).sum().float()
        return result


def training_step(self, *args, **kwargs):
    module, trainer = self.lightning_module, self.lightning_module.trainer
    steps = trainer.accumulate_grad_batches
    is_ours = module.automatic_optimization and not self.handles_gradient_accumulation
    if not is_ours or steps * trainer.world_size == 1:
        return unpatched(self, *args, **kwargs)
    with CountTokens() as seen:
        output = unpatched(self, *args, **kwargs)
    is_first = trainer.fit_loop.epoch_loop.batch_idx % steps == 0
    before = self.label_tokens = 0.0 if is_first else getattr(self, "label_tokens", 0.0)
    loss = output["loss"] if isinstance(output, dict) else output
    if loss is None or seen.mean is None or not loss.allclose(seen.mean.to(loss), 0, 0, True):
        return output
    self.label_tokens += float(self.reduce(seen.count.clone(), reduce_op="mean"))
    for parameter in module.parameters():
        if before and parameter.grad is not None:
            parameter.grad.mul_(before / self.label_tokens)
    weight = steps * float(seen.count) / (self.label_tokens or 1)  # The loop divides by steps.
    loss = torch.lerp(loss.detach(), loss, weight)  # The same value, with a scaled gradient.
    return {**output, "loss": loss} if isinstance(output, dict) else loss


PATCHES = [mock.patch.object(Strategy, "training_step", training_step)]
