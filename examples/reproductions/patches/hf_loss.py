"""transformers: compute a causal model's training loss in chunks, from its hidden states.

Left to fixkit: models that scale or cap their logits, a loss of one's own, evaluation, sharding.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import Trainer

CHUNK_TOKENS = 256
PLAIN_HEADS = {"gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"}
unpatched = Trainer.compute_loss


def compute_loss(self, model, inputs, return_outputs=False, *args, **kwargs):
    lm = getattr(self.model, "get_base_model", lambda: self.model)()  # Without PEFT's wrapper.
    is_plain = getattr(getattr(lm, "config", None), "model_type", None) in PLAIN_HEADS
    head = lm.get_output_embeddings() if is_plain and "_loss_function" not in vars(lm) else None
    reads_logits = return_outputs or self.label_smoother or self.compute_loss_func
    reads_logits = reads_logits or type(self).compute_loss is not Trainer.compute_loss
    is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1
    if type(head) is not torch.nn.Linear or reads_logits or is_sharded:
        return unpatched(self, model, inputs, return_outputs, *args, **kwargs)

    def summed(hidden, labels):
        logits = F.linear(hidden.to(head.weight), head.weight, head.bias).float()
        return F.cross_entropy(logits, labels.to(logits.device), reduction="sum")

    def loss_function(logits, labels, num_items_in_batch=None, shift_labels=None, **_):
        labels = F.pad(labels[:, 1:], (0, 1), value=-100) if shift_labels is None else shift_labels
        hidden, labels = logits[labels != -100], labels[labels != -100]
        chunks = zip(hidden.split(CHUNK_TOKENS), labels.split(CHUNK_TOKENS), strict=True)
        total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
        return total / (max(len(labels), 1) if num_items_in_batch is None else num_items_in_batch)

    with (
        mock.patch.object(head, "forward", lambda hidden: hidden),  # So "logits" are hidden states.
        mock.patch.object(lm, "_loss_function", loss_function, create=True),
    ):
        return unpatched(self, model, inputs, return_outputs, *args, **kwargs)


PATCHES = [mock.patch.object(Trainer, "compute_loss", compute_loss)]
