"""The precision fix beside bitsandbytes layers."""

import bitsandbytes
import pytest
import torch
from torch import nn

import fixkit


def quantised(storage=torch.uint8):
    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear4bit(64, 64, compute_dtype=torch.float16, quant_storage=storage)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), layer, nn.Linear(64, 2))
    model[1:3].requires_grad_(False)
    return model.half().to("cpu")


@pytest.mark.parametrize("storage", [torch.uint8, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_packed_weights_stay_and_the_rest_trains(storage, autocast):
    def step():
        model.zero_grad()
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            loss = model(torch.randn(3, 64).half()).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.AdamW(trained))

    model = quantised(storage)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    packed = model[2].weight.data.clone()
    assert model[2].weight.quant_state is not None
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        step()

    assert [finding.status for finding in fixkit.upcast_trainable(model)] == ["fixed"]
    step()
    assert torch.equal(model[2].weight.data.view(torch.uint8), packed.view(torch.uint8))
    assert all((p.dtype == torch.float32) == p.requires_grad for p in model.parameters())
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in trained)


def test_a_bias_that_its_layer_would_cast_back_is_reported():
    model = quantised()
    model[2].bias.data = model[2].bias.data.float()
    model(torch.randn(3, 64).half())
    assert model[2].bias.dtype == torch.float16

    model[2].bias.requires_grad_()
    fixed, warning = fixkit.upcast_trainable(model)
    assert (fixed.status, warning.status) == ("fixed", "warning")
    assert (warning.setting, warning.topic) == ("precision", "biases")
