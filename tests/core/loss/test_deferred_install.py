"""Heads that are not a bare nn.Linear, and models that are copied, saved or applied to twice."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import (
    HIDDEN,
    VOCAB,
    TinyLM,
    batch,
    fix,
    grads,
    own_loss,
    pair,
    statuses,
    summary,
)

IDS, LABELS = batch()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(HIDDEN, VOCAB).requires_grad_(False)
        self.down, self.up = nn.Linear(HIDDEN, 2), nn.Linear(2, VOCAB)

    def forward(self, hidden):
        result = self.base(hidden)
        result += self.up(self.down(hidden)) * 0.5
        return result


class Normalised(nn.Linear):
    def forward(self, hidden):
        return F.linear(hidden.to(self.weight.dtype), F.normalize(self.weight), self.bias)


class ByMatmul(nn.Linear):
    def forward(self, hidden):
        return hidden @ self.weight.T + self.bias


class Int8(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.weight = nn.Parameter((self.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, hidden):
        return F.linear(hidden, self.weight.to(hidden.dtype) / 100, self.bias)


class NoLinear(nn.Embedding):
    def forward(self, hidden):
        return hidden @ self.weight.T


class Unembed(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(HIDDEN, VOCAB))

    def forward(self, hidden):
        return hidden @ self.matrix


def hooked(register):
    head = nn.Linear(HIDDEN, VOCAB)
    register(head)
    return head


HEADS = {
    "adapter": (Adapted, "fixed"),
    "own forward": (lambda: Normalised(HIDDEN, VOCAB), "fixed"),
    "parametrised": (lambda: hooked(nn.utils.parametrizations.weight_norm), "fixed"),
    "frozen": (lambda: nn.Linear(HIDDEN, VOCAB).requires_grad_(False), "fixed"),
    "stack": (
        lambda: nn.Sequential(nn.Linear(HIDDEN, 9), nn.GELU(), nn.Linear(9, VOCAB), nn.Tanh()),
        "fixed",
    ),
    "forward hook": (
        lambda: hooked(lambda h: h.register_forward_hook(lambda m, x, y: y * x[0].mean())),
        "fixed",
    ),
    "pre-hook": (
        lambda: hooked(lambda h: h.register_forward_pre_hook(lambda m, x: x[0] * 2)),
        "fixed",
    ),
    "backward hook": (
        lambda: hooked(lambda h: h.register_full_backward_pre_hook(lambda m, g: (g[0] * 2,))),
        "not_needed",
    ),
    "matmul": (lambda: ByMatmul(HIDDEN, VOCAB), "fixed"),
    "quantised": (lambda: Int8(HIDDEN, VOCAB), "not_needed"),
    "embedding": (lambda: NoLinear(VOCAB, HIDDEN), "fixed"),
    "bare parameter": (Unembed, "fixed"),
    "no weight": (lambda: nn.ZeroPad1d((0, VOCAB - HIDDEN)), "warning"),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_is_chunked_or_reported_and_always_right(kind):
    make, status = HEADS[kind]
    outcomes = []
    for fixed in (False, True):
        torch.manual_seed(0)
        model = TinyLM()
        model.head = make()
        model.double()
        report = fix(model) if fixed else None
        loss = own_loss(model(IDS), LABELS)
        loss.backward()
        outcomes.append((loss, grads(model)))
    assert_close(*outcomes)
    assert statuses(report) == {status}


def test_a_model_that_never_calls_its_head_is_reported():
    class Fused(TinyLM):
        def forward(self, ids):
            return fixkit.linear_cross_entropy(self.embed(ids), self.head.weight, ids)

    model = Fused()
    report = fix(model)
    model(IDS)
    assert summary(report) == [("not_needed", "loss.head", "head")]
    assert "Liger" in str(report)


def test_a_misspelt_head_is_refused():
    model = TinyLM()
    with pytest.raises(fixkit.FixkitError, match=r"'haed'.* such as: head"):
        fixkit.apply(model, {"loss": {"head": "haed"}})


def test_applying_twice_equals_applying_once():
    _, model, report = pair()
    own_loss(model(IDS), LABELS)
    hooks, findings = dict(model.head._forward_pre_hooks), report.findings
    assert fix(model) is report
    assert (model.head._forward_pre_hooks, report.findings) == (hooks, findings)
    fix(model, chunk=1000)
    assert len(model.head._forward_pre_hooks) == 1
    assert type(model(IDS)) is torch.Tensor


def replica(model):
    """Replicate as DataParallel does, which would need several devices."""
    copied = model._replicate_for_data_parallel()
    copied.head = model.head._replicate_for_data_parallel()
    copied.head.weight, copied.head.bias = model.head.weight * 1, model.head.bias * 1
    return copied


@pytest.mark.parametrize("clone", [copy.deepcopy, replica])
def test_a_copy_uses_its_own_weights(clone):
    outcomes = []
    for model in pair()[:2]:
        copied = clone(model)
        with torch.no_grad():
            copied.head.weight *= 2
        outcomes.append([own_loss(one(IDS), LABELS) for one in (model, copied)])
    assert_close(*outcomes)
    assert outcomes[1][0] != outcomes[1][1]


@pytest.mark.slow
def test_a_saved_model_loads_and_runs_without_fixkit(tmp_path):
    model = nn.Sequential(nn.Embedding(VOCAB, HIDDEN), nn.Linear(HIDDEN, VOCAB))
    fixkit.apply(model, {"loss": {"head": "1", "chunk_tokens": 2}})
    torch.save((model, IDS, model(IDS).logsumexp(-1)), tmp_path / "model.pt")
    code = """
import sys, torch
sys.modules["fixkit"] = None
model, ids, expected = torch.load("model.pt", weights_only=False)
model.load_state_dict(model.state_dict())
torch.testing.assert_close(model(ids).logsumexp(-1), expected)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("has_own_forward", [False, True])
def test_a_head_that_zero3_partitions_is_deferred_if_its_forward_is_plain(has_own_forward):
    *models, report = pair()
    for model in models:
        model.head.weight.ds_id = 0
        if has_own_forward:
            model.head.forward = lambda x, head=model.head: nn.Linear.forward(head, x) * 2
        model(IDS).logsumexp(-1).sum().backward()
        assert not model.head._forward_hooks
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))
    assert statuses(report) == {"not_needed" if has_own_forward else "fixed"}
