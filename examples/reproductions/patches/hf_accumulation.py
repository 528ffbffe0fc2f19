"""transformers: where compute_loss returns a microbatch's mean, weight it by its label tokens.

It acts where model_accepts_loss_kwargs is False, and takes the loss for a mean over the labels.

Left to fixkit: proving that it is one; a loss that accepts num_items_in_batch and ignores it.
"""

from unittest import mock

import torch
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

unpatched_samples, unpatched_step = Trainer.get_batch_samples, Trainer.training_step


def get_batch_samples(self, *args, **kwargs):
    batches, num_items = unpatched_samples(self, *args, **kwargs)
    is_scaled = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
    is_scaled = is_scaled or getattr(self, "loss_is_scaled_for_ga", None) is not None
    self.loss_weights = []
    if batches and not is_scaled and all(torch.is_tensor(b.get("labels")) for b in batches):
        lm = getattr(self.model, "get_base_model", lambda: self.model)()  # Without PEFT's wrapper.
        shift = int(any(kind.__name__ in CAUSAL.values() for kind in type(lm).__mro__))
        counts = torch.stack([batch["labels"][..., shift:].ne(-100).sum() for batch in batches])
        total = self.accelerator.reduce(counts.sum().float().to(self.args.device), "mean")
        self.loss_weights = (counts / max(total.item(), 1e-9)).tolist()
    return batches, num_items


def training_step(self, *args, **kwargs):
    if not getattr(self, "loss_weights", None):
        return unpatched_step(self, *args, **kwargs)
    steps = self.args.gradient_accumulation_steps  # The step divides by this, or by the next.
    weight = self.loss_weights.pop(0) * getattr(self, "current_gradient_accumulation_steps", steps)
    compute_loss = self.compute_loss
    with mock.patch.object(self, "compute_loss", lambda *a, **k: compute_loss(*a, **k) * weight):
        return unpatched_step(self, *args, **kwargs)


PATCHES = [
    mock.patch.multiple(Trainer, get_batch_samples=get_batch_samples, training_step=training_step)
]
