"""bf16 weights under a gradient scaler, which CUDA refuses and a CPU accepts."""

import pytest
import torch
from torch.optim import SGD, AdamW

from tests.core.precision.test_effects import assert_same, run

BF16 = {"scaled": True, "dtype": torch.bfloat16}


@pytest.fixture
def _as_on_cuda(monkeypatch):
    """A shim: CUDA's kernel is dispatched for fp16 and wider floats only."""
    unscale = torch._amp_foreach_non_finite_check_and_unscale_

    def without_bf16(gradients, *rest):
        if gradients[0].dtype == torch.bfloat16:
            raise RuntimeError("not implemented for 'BFloat16'")
        unscale(gradients, *rest)

    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", without_bf16)


@pytest.mark.usefixtures("_as_on_cuda")
@pytest.mark.parametrize("make", [SGD, AdamW])
def test_where_the_scaler_refuses_them_they_train_as_fp32_weights(make):
    for config in (None, {"mode": "observe"}, {"precision": {"upcast": False}}):
        with pytest.raises(RuntimeError, match="BFloat16"):
            run(make, config, **BF16)
    for mode in ("fix", "exact"):
        weights, found = run(make, {"mode": mode}, **BF16)
        assert_same(weights, run(make, upcast_by_hand=True, **BF16)[0])
        assert found == [("fixed", "rescued", "precision")]


@pytest.mark.usefixtures("_as_on_cuda")
def test_without_a_scaler_they_stay():
    weights, found = run(AdamW, {"mode": "fix"}, dtype=torch.bfloat16)
    assert_same(weights, run(AdamW, dtype=torch.bfloat16)[0])
    assert {status for status, *_ in found} <= {"not_needed"}


def test_where_the_scaler_takes_them_they_stay():
    weights, found = run(AdamW, {"mode": "fix"}, **BF16)
    assert_same(weights, run(AdamW, **BF16)[0])
    assert {status for status, *_ in found} <= {"not_needed"}
