"""Small plain modules with the parts that meta loading loses, and ways to run the fix."""

import torch
from torch import nn

import fixkit

IDS = torch.tensor([[1, 5, 2, 7]])
LOADED = ("init.weights", "")
OVERWRITE = ("init.overwrite", "weights left")
TIE = "embed.weight = head.weight"


class Rotary(nn.Module):
    def __init__(self, width, base=10_000.0):
        super().__init__()
        self.width, self.base = width, base
        self.register_buffer("inv_freq", base ** -(torch.arange(width) / width), persistent=False)

    def forward(self, hidden):
        return hidden * torch.outer(torch.arange(hidden.shape[1]), self.inv_freq).cos()


class Forgetful(nn.Module):
    """Keeps neither its base nor a way to compute its buffer again."""

    def __init__(self, base=10_000.0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.register_buffer("table", base ** -torch.arange(4.0), persistent=False)


class Tiny(nn.Module):
    def __init__(self, vocabulary=11, tied=True):
        super().__init__()
        self.vocabulary, self.tied = vocabulary, tied
        self.embed = nn.Embedding(vocabulary, 8)
        self.rotary = Rotary(8, base=500.0)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
        self.head = nn.Linear(8, vocabulary, bias=False)
        self.register_buffer("steps", torch.tensor(3))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.rotary(self.embed(ids))))


def on_meta(kind=Tiny, **arguments):
    with torch.device("meta"):
        return kind(**arguments)


def emptied(kind=Tiny, **arguments):
    """What to_empty() gives, with its undefined memory made visibly wrong."""
    model = on_meta(kind, **arguments).to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(77)
    return model


def without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}


def same(model, reference):
    return torch.equal(model(IDS), reference(IDS))


def run_init(model, config=None, **facts):
    session = fixkit.Session(config or {})
    session.fix(session.describe(model, **facts), "init")
    return session.report.findings


def rows(findings, status):
    """The setting and topic of each finding of the init fix that has this status."""
    return [(f.setting, f.topic) for f in findings if f.fix == "init" and f.status == status]


def message(findings, status, setting, topic=""):
    """The message of the one such finding, in which to look for a name or a count."""
    key = ("init", status, setting, topic)
    (found,) = [f for f in findings if (f.fix, f.status, f.setting, f.topic) == key]
    return found.message
