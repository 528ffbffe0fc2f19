from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

import fixkit

EOS = 2


def tokenizer(pad=EOS, side="right"):
    """All that the core reads from a tokenizer. The real ones are tested in tests/hf."""
    return SimpleNamespace(pad_token_id=pad, eos_token_id=EOS, padding_side=side)


class Bag(nn.Module):
    """Sums the embeddings of the tokens that its mask keeps."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8)

    def forward(self, input_ids, attention_mask=None, labels=None, **kwargs):
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return (self.embed(input_ids) * mask[..., None]).sum(1)


class Maskless(Bag):
    def forward(self, input_ids, labels=None, **kwargs):
        return self.embed(input_ids).sum(1)


def guarded(collate_fn, *, model=None, pad=EOS, **settings):
    session = fixkit.Session({"collate": settings})
    run = session.describe(model or Bag(), tokenizer=tokenizer(pad))
    return through_loader(session, run, collate_fn), session.report


def said(report, status):
    return " ".join(found.message for found in report.findings if found.status == status)


def through_loader(session, run, collate_fn):
    """Return the collate_fn that a loader has after the session has seen it."""
    loader = DataLoader([], collate_fn=collate_fn)
    session.wrap_loader(run, loader)
    return loader.collate_fn
