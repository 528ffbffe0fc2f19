"""A tiny language model, and the means to run one piece of code with and without fixkit."""

import copy

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fixkit

BATCH, LENGTH, HIDDEN, VOCAB, CHUNK = 3, 7, 8, 37, 4
SYNCING = ("_local_scalar_dense", "nonzero", "equal", "masked_select")


class TinyLM(nn.Module):
    def __init__(self, hidden=HIDDEN, vocab=VOCAB, bias=True, tied=False):
        super().__init__()
        self.embed = nn.Embedding(vocab, hidden)
        self.body = nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, vocab, bias=bias)
        nn.init.normal_(self.head.weight)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(torch.tanh(self.body(self.embed(ids))))


def batch(seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCAB, (2, BATCH, LENGTH), generator=generator)
    labels[torch.rand(labels.shape, generator=generator) < 0.3] = -100
    return ids, labels


def with_label_tokens(*counts):
    """Return one microbatch for each count, with that many labels that are not ignored."""
    batches = [batch(seed) for seed in range(len(counts))]
    for (ids, labels), count in zip(batches, counts, strict=True):
        labels.copy_(ids).view(-1)[count:] = -100
    return batches


def fix(model, chunk=CHUNK, **config):
    loss = {"head": "head", "chunk_tokens": chunk}
    return fixkit.apply(model, {"loss": loss, "report": False, **config})


def pair(seed=0, dtype=torch.float64, **options):
    """Return an unpatched model, its copy with fixkit applied, and the copy's report."""
    torch.manual_seed(seed)
    unpatched = TinyLM(**options).to(dtype)
    fixed = copy.deepcopy(unpatched)
    return unpatched, fixed, fix(fixed)


def loss_findings(report):
    return [finding for finding in report.findings if finding.fix == "loss"]


def statuses(report):
    return {finding.status for finding in loss_findings(report)}


def use_of(logits):
    """Return the record of whether a head's deferred logits get chunked or computed in full."""
    return logits.lazy_storage.node.saved_head.use


def summary(report):
    """Return the status, setting and topic of each finding of the loss fix."""
    return [(finding.status, finding.setting, finding.topic) for finding in loss_findings(report)]


def grads(*models):
    return [parameter.grad for model in models for parameter in model.parameters()]


def backward(result):
    """Backpropagate from every differentiable tensor in ``result``, with uneven weights."""
    terms = [
        (part * torch.linspace(0.5, 1.5, part.numel(), dtype=part.dtype).view(part.shape)).sum()
        for part in tree_leaves(result)
        if isinstance(part, torch.Tensor) and part.requires_grad
    ]
    if terms:
        sum(terms).backward()


class Meter(TorchDispatchMode):
    """Counts matmuls' multiplications, syncs with the device, and the largest storage's size."""

    largest = multiplications = syncs = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.multiplications += args[-2].numel() * args[-1].shape[1]
        masks = op is torch.ops.aten.index.Tensor and args[1][0].dtype == torch.bool
        self.syncs += masks or op.overloadpacket.__name__ in SYNCING
        for part in tree_leaves(result):
            if type(part) is torch.Tensor and not part.is_meta:
                size = part.untyped_storage().nbytes() // part.element_size()
                self.largest = max(self.largest, size)
        return result


def own_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
