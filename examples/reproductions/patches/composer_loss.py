"""Composer: compute a HuggingFaceModel's training loss in chunks, from its hidden states.

Left to fixkit: train metrics and a loss of one's own, which read the logits; models that scale or
cap their logits; evaluation; FSDP.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from composer.models import HuggingFaceModel
from torch.utils.checkpoint import checkpoint

CHUNK_TOKENS = 256
PLAIN_HEADS = {"gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"}
unpatched = HuggingFaceModel.forward


def forward(self, batch):
    is_plain = self.config.model_type in PLAIN_HEADS and self.config.use_return_dict
    head = self.model.get_output_embeddings() if is_plain else None
    is_sharded = any("fsdp" in type(module).__module__ for module in self.modules())
    reads_logits = self.train_metrics or type(self).loss is not HuggingFaceModel.loss
    is_step = self.training and torch.is_grad_enabled() and "labels" in batch
    if type(head) is not torch.nn.Linear or is_sharded or reads_logits or not is_step:
        return unpatched(self, batch)

    def summed(hidden, labels):
        logits = F.linear(hidden, head.weight, head.bias).float()
        return F.cross_entropy(logits, labels, reduction="sum")

    with mock.patch.object(head, "forward", lambda hidden: hidden):
        outputs = unpatched(self, {key: batch[key] for key in batch if key != "labels"})
    kept = batch["labels"][:, 1:] != -100
    hidden, labels = outputs["logits"][:, :-1][kept], batch["labels"][:, 1:][kept]
    chunks = zip(hidden.split(CHUNK_TOKENS), labels.split(CHUNK_TOKENS), strict=True)
    total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
    return type(outputs)(**{**outputs, "loss": total / max(len(labels), 1), "logits": None})


PATCHES = [mock.patch.object(HuggingFaceModel, "forward", forward)]
