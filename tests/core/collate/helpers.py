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


def findings(report, status):
    """Return the setting and the topic of each finding of the collate fix with this status."""
    return {
        (f.setting, f.topic) for f in report.findings if (f.fix, f.status) == ("collate", status)
    }


def messages(report, status):
    """Return the text of those findings, to look for a name or a number in it."""
    return " ".join(f.message for f in report.findings if (f.fix, f.status) == ("collate", status))


def loader_with(collate, data=(), *, tokenizer=None, training=False, **settings):
    session = fixkit.Session({"collate": settings, "report": False})
    loader = DataLoader(data, batch_size=2, collate_fn=collate)
    run = session.describe(Bag(), tokenizer=tokenizer, training=True)
    session.wrap_loader(run, loader, training=training)
    return loader, session.report


def padding(side="right", shift=False):
    """Return a collator that trains on every token."""

    def collate(samples):
        texts = [sample["input_ids"] for sample in samples]
        pads = [[0] * (max(map(len, texts)) - len(text)) for text in texts]
        pairs = zip(texts, pads, strict=True)
        ids = torch.tensor([pad + text if side == "left" else text + pad for text, pad in pairs])
        labels = ids.masked_fill(ids == 0, -100)
        if shift:
            ids, labels = ids[:, :-1], labels[:, 1:]
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    return collate


def through_loader(session, run, collate_fn):
    """Return the collate_fn that a loader has after the session has seen it."""
    loader = DataLoader([], collate_fn=collate_fn)
    session.wrap_loader(run, loader)
    return loader.collate_fn
