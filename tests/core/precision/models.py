"""Small fp16 models and the comparison that the precision tests share."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, hidden):
        normed = self.norm(hidden)
        hidden = hidden + self.attention(normed, normed, normed, need_weights=False)[0]
        return hidden + self.mlp(hidden)


class Tiny(nn.Module):
    """A language model that reads its embedding's weight from outside, as many tied heads do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(16, 16)
        self.reentrant = None

    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            if self.reentrant is None:
                hidden = block(hidden)
            else:
                hidden = hidden if hidden.requires_grad else hidden.requires_grad_()
                hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        logits = F.linear(self.head(hidden), self.embed.weight)
        return F.cross_entropy(logits.float().flatten(0, 1), ids.roll(1, 1).flatten())


IDS = torch.arange(24).view(3, 8) * 7 % 20


def tiny(trained=""):
    torch.manual_seed(0)
    return train_only(Tiny().half(), trained)


def train_only(model, part):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part in name)
    assert any(parameter.requires_grad for parameter in model.parameters())
    return model


def gradient(model, loss):
    """The gradient of every trainable parameter, as one fp32 vector."""
    model.zero_grad()
    (loss * 256).backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([parameter.grad.float().flatten() for parameter in trained]) / 256


def assert_as_close_as_fp16(ours, unpatched, exact):
    """Rounding differs from path to path, so the bound is twice the error of the fp16 model."""
    assert (ours - exact).norm() <= 2 * (unpatched - exact).norm()
    assert (ours - exact).norm() <= 0.01 * exact.norm()


def flat_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def dtypes(model):
    return {parameter.dtype for parameter in model.parameters()}
