"""A CPU that lacks bf16 instructions multiplies tiles in fp32. Here any CPU takes both ways."""

import pytest
import torch
import torch.nn.functional as F

import fixkit
from fixkit.fixes.loss.chunked import matmul


@pytest.mark.parametrize("in_fp32", [True, False])
@pytest.mark.parametrize("kind", ["trained", "frozen", "autocast"])
def test_gradients_are_as_accurate_as_torchs(kind, in_fp32, monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_emulates", lambda dtype: in_fp32)
    monkeypatch.setattr(matmul, "_TILE", 24)
    monkeypatch.setattr(matmul, "_THINNEST", 1)
    torch.manual_seed(0)
    values = [torch.randn(shape).bfloat16() / 2 for shape in [(150, 56), (301, 56), (301,)]]
    labels = torch.randint(301, (150,))

    def gradients(loss, dtype):
        inputs = [value.to(dtype, copy=True) for value in values]
        trained = [one.requires_grad_() for one in inputs[: 1 if kind == "frozen" else 3]]
        with torch.autocast("cpu", enabled=kind == "autocast"):
            value = loss(*inputs)
        return torch.autograd.grad(value, trained)

    def plain(hidden, weight, bias):
        return F.cross_entropy(F.linear(hidden, weight, bias).double(), labels)

    def chunked(hidden, weight, bias):
        return fixkit.linear_cross_entropy(hidden, weight, labels, bias=bias, chunk_tokens=32)

    dtype = torch.float32 if kind == "autocast" else torch.bfloat16
    found = gradients(plain, torch.float64), gradients(plain, dtype), gradients(chunked, dtype)
    for exact, theirs, ours in zip(*found, strict=True):
        assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()
