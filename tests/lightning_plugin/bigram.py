"""A language model that is quick to compile, and that a new process imports quickly."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class Bigram(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(256, 8), nn.Linear(8, 256)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.embedding(input_ids[:, :-1]))
        return SimpleNamespace(loss=F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten()))


def ragged_rows():
    rows = (torch.arange(row, 2 * row + 3) for row in range(2, 10))
    return [{"input_ids": ids, "labels": ids} for ids in rows]
