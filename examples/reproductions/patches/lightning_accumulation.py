"""Lightning: where training_step returns a mean cross-entropy, weight it by its label tokens.

The gradients are kept as a running mean over the update's tokens, so no batch is read ahead.
The count is the one that the cross-entropy divided by, whatever the step shifts or ignores.

Left to fixkit: label smoothing; a mean that is written out, chunked or compiled; Fabric.
"""

from collections.abc import Mapping
from unittest import mock

import torch
from lightning.pytorch.strategies import Strategy

unpatched = Strategy.training_step


def training_step(self, *args, **kwargs):
    output = unpatched(self, *args, **kwargs)
    module, trainer = self.lightning_module, self.lightning_module.trainer
    steps = trainer.accumulate_grad_batches
    if trainer.fit_loop.epoch_loop.batch_idx % steps == 0:
        self.label_tokens = 0.0
    loss = output.get("loss") if isinstance(output, Mapping) else output
    node = getattr(loss, "grad_fn", None)
    is_mean = node is not None and node.name().startswith("NllLoss") and node._saved_reduction == 1
    is_ours = module.automatic_optimization and not self.handles_gradient_accumulation
    if not (is_mean and is_ours and steps * trainer.world_size > 1):
        return output
    count, before = node._saved_total_weight.float(), getattr(self, "label_tokens", 0.0)
    self.label_tokens = before + float(self.reduce(count.clone(), reduce_op="mean"))
    for parameter in module.parameters() if before else ():
        if parameter.grad is not None:
            parameter.grad.mul_(before / self.label_tokens)
    weight = steps * float(count) / (self.label_tokens or 1)  # The loop divides by steps.
    loss = torch.lerp(loss.detach(), loss, weight)  # The same value, with a scaled gradient.
    return {**output, "loss": loss} if isinstance(output, Mapping) else loss


PATCHES = [mock.patch.object(Strategy, "training_step", training_step)]
