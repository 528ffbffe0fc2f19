"""A language model in plain torch, a plugin that builds it, and the allocator's own peak."""

import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fixkit
from fixkit.commands.plan.estimate import Estimator
from fixkit.plugins import load_plugins

VOCABULARY, WIDTH = 4000, 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden):
        heads = self.norm(hidden).unflatten(-1, (4, -1)).transpose(1, 2)
        dropout = getattr(self, "dropout", 0.0)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)
        return hidden + self.down(F.gelu(self.up(mixed.transpose(1, 2).flatten(2))))


class Model(nn.Module):
    def __init__(self, checkpointing=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.checkpointing = checkpointing

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels, attention_mask=None):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            recompute = self.checkpointing and self.training
            hidden = checkpoint(block, hidden, use_reentrant=False) if recompute else block(hidden)
        logits = self.head(hidden)
        loss = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return SimpleNamespace(loss=loss, logits=logits)


class Builder:
    @fixkit.hookimpl(tryfirst=True)
    def fixkit_build_model(self, dtype, lora_rank, checkpointing):
        if lora_rank:
            raise fixkit.FixkitError("This model has no LoRA.")
        with torch.device("meta"):
            return Model(checkpointing).to(dtype)


def estimator():
    plugins = load_plugins()
    plugins.register(Builder())
    return Estimator(plugins)


def allocated_peak(work):
    """Return the most bytes that ``work`` holds, from the CPU allocator's own record."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda e: e.start_ns() if hasattr(e, "start_ns") else e.start_us())
    return max(itertools.accumulate(event.nbytes() for event in events))
