from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

import fixkit

X, EOS, BOS = -100, 2, 3


def tokenizer(pad=EOS, adds_bos=False):
    ids = {"pad_token_id": pad, "eos_token_id": EOS, "bos_token_id": BOS}
    return SimpleNamespace(**ids, padding_side="right", encode=lambda text: [BOS] * adds_bos)


def loader_of(collate, data=(), *, mode="fix", facts=None, training=False, **settings):
    """Return a loader whose collator fixkit has wrapped, and the report."""
    session = fixkit.Session({"mode": mode, "collate": settings, "report": False})
    loader = DataLoader(data, batch_size=2, collate_fn=collate)
    known = {"model": nn.Embedding(32, 2), "tokenizer": tokenizer(), **(facts or {})}
    session.wrap_loader(session.describe(**known), loader, training=training)
    return loader, session.report


def checked(collate, **options):
    loader, report = loader_of(collate, **options)
    return loader.collate_fn, report


def outcomes(report):
    """Return the status, effect and key of each finding that is not ``not_needed``."""
    found = (f for f in report.findings if f.status != "not_needed")
    return {(f.status, f.effect, f.setting.removeprefix("collate.")) for f in found}


def changed(key):
    return {("fixed", "changed_result", key)}


def warned(key):
    return {("warning", "none", key)}


def padding(side="right", shift=False):
    """Return a collator that pads with 0 and trains on every token."""

    def collate(samples):
        texts = [sample["input_ids"] for sample in samples]
        pads = [[0] * (max(map(len, texts)) - len(text)) for text in texts]
        pairs = zip(texts, pads, strict=True)
        ids = torch.tensor([pad + text if side == "left" else text + pad for text, pad in pairs])
        labels = ids.masked_fill(ids == 0, X)
        if shift:
            ids, labels = ids[:, :-1], labels[:, 1:]
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    return collate
