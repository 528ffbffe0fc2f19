"""Ludwig: weight each microbatch of an LLM by its label tokens.

The gradients are kept as a running mean over the update's tokens, so no batch is read ahead.

Left to fixkit: several ranks, and the microbatches that Ludwig drops at the end of an epoch.
"""

from unittest import mock

import torch
from ludwig.trainers.trainer_llm import FineTuneTrainer

unpatched = FineTuneTrainer.train_step


def train_step(self, *args, **kwargs):
    (feature,) = self.model.output_features.values()
    steps = self.gradient_accumulation_steps
    is_token_mean = "next_token" in feature.loss.type and not self.regularization_lambda
    if steps == 1 or not is_token_mean or self.distributed.size() > 1:
        return unpatched(self, *args, **kwargs)
    gradients = [p.grad for p in self.model.parameters() if p.grad is not None]

    def weight_loss(loss_function, inputs, loss):
        count = int(inputs[1][:, 1:].ne(-100).sum())
        before = getattr(self, "label_tokens", 0) if gradients else 0
        self.label_tokens = before + count
        for gradient in gradients if before else ():
            gradient.mul_(before / self.label_tokens)
        weight = steps * count / max(self.label_tokens, 1)  # The step divides by steps.
        return torch.lerp(loss.detach(), loss, weight)  # The same value, with a scaled gradient.

    with feature.train_loss_function.register_forward_hook(weight_loss):
        return unpatched(self, *args, **kwargs)


PATCHES = [mock.patch.object(FineTuneTrainer, "train_step", train_step)]
