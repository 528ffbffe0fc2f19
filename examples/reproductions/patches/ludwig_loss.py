"""Ludwig: compute an LLM's training loss in chunks, from its hidden states.

Left to fixkit: the metrics, which compute the logits once an update, after the backward pass;
evaluation; models that scale or cap their logits; several ranks.
"""

from unittest import mock

import torch
import torch.nn.functional as F
from ludwig.trainers.trainer_llm import FineTuneTrainer
from torch.utils.checkpoint import checkpoint

PLAIN_HEADS = {"falcon", "gpt2", "gpt_neox", "llama", "mistral", "phi3", "qwen2", "qwen3"}
unpatched = FineTuneTrainer.train_step


def train_step(self, *args, **kwargs):
    llm, head = self.model, self.model.model.get_output_embeddings()
    ((name, feature),) = llm.output_features.items()
    is_plain = llm.model.config.model_type in PLAIN_HEADS and type(head) is torch.nn.Linear
    if not is_plain or "next_token" not in feature.loss.type or self.distributed.size() > 1:
        return unpatched(self, *args, **kwargs)
    # The metrics come after the optimizer's step, and need the head as it was before.
    old = [p.detach().clone() if p.requires_grad else p for p in head.parameters()]

    def summed(hidden, labels):
        logits = F.linear(hidden.to(head.weight), head.weight, head.bias).float()
        return F.cross_entropy(logits, labels.to(logits.device), reduction="sum")

    def loss(hidden, labels):
        kept = labels[:, 1:] != -100
        hidden, labels = hidden[:, :-1][kept], labels[:, 1:][kept].long()
        chunks = zip(hidden.split(256), labels.split(256), strict=True)
        total = sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks)
        return total / max(len(labels), 1)

    def to_predictions(outputs):
        logits = F.linear(outputs["logits"].detach().to(old[0]), *old).float()
        return {name: {**outputs, **feature.predictions({f"{name}::logits": logits}, name)}}

    with (
        mock.patch.object(head, "forward", lambda hidden: hidden),  # So "logits" are hidden states.
        mock.patch.object(feature.train_loss_function, "forward", loss),
        mock.patch.object(llm, "outputs_to_predictions", to_predictions),
    ):
        return unpatched(self, *args, **kwargs)


PATCHES = [mock.patch.object(FineTuneTrainer, "train_step", train_step)]
