import copy

import pytest
import torch
from torch import nn

from fixkit.errors import FixkitError
from fixkit.fixes.precision.upcast import upcast_trainable
from tests.core.health.loop import outcome
from tests.core.precision.models import IDS, dtypes, tiny


def scaled_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    scaler.scale(model(IDS)).backward()
    scaler.step(optimizer)


def test_a_scaler_steps_exactly_as_on_an_fp32_model():
    model, reference = tiny(), tiny().float()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaled_step(model, optimizer)
    model.zero_grad()

    upcast_trainable(model)
    scaled_step(model, optimizer)
    scaled_step(reference, torch.optim.AdamW(reference.parameters()))
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


def test_identity_ties_and_frozen_weights_are_kept():
    model = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4)).half()
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(model[0].weight.data)
    model[3].requires_grad_(False)
    before = list(model.parameters())

    (finding,) = upcast_trainable(model)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()
    assert [layer.weight.dtype for layer in model] == [torch.float32] * 3 + [torch.float16]
    assert outcome(finding) == ("fixed", "precision", "")
    assert "32 bytes" in finding.done


def test_gradients_and_optimizer_state_follow():
    model = nn.Linear(4, 4, bias=False).half()
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    model(torch.ones(4).half()).sum().backward()
    optimizer.step()
    state = copy.deepcopy(optimizer.state[model.weight])

    (finding,) = upcast_trainable(model, optimizers=[optimizer])
    assert f"{16 * 2 * 5} bytes" in finding.done
    torch.testing.assert_close(model.weight.grad, torch.ones(4, 4), rtol=0, atol=0)
    widened = {key: value.float() for key, value in state.items()}
    torch.testing.assert_close(optimizer.state[model.weight], widened, rtol=0, atol=0)
    optimizer.step()


def test_a_graph_that_is_still_alive_does_not_round_later_gradients():
    model = nn.Linear(1, 1, bias=False).half()
    earlier = model(torch.ones(1).half())
    upcast_trainable(model)
    model(torch.tensor([1e-10])).backward()
    assert torch.equal(model.weight.grad, torch.tensor([[1e-10]]))
    assert earlier.grad_fn is not None


def test_twice_equals_once():
    model = tiny("bias")
    upcast_trainable(model)
    hooks = [dict(module._forward_pre_hooks) for module in model.modules()]
    assert list(map(outcome, upcast_trainable(model))) == [("not_needed", "precision", "no fp16")]
    assert hooks == [dict(module._forward_pre_hooks) for module in model.modules()]


def test_parameters_that_are_unfrozen_later_are_upcast_by_the_next_call():
    model = tiny("head")
    upcast_trainable(model)
    upcast_trainable(model.requires_grad_())
    assert torch.equal(model(IDS), tiny().float()(IDS))
    assert not model._forward_hooks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_dtypes_are_untouched(dtype):
    model = tiny().to(dtype)
    assert list(map(outcome, upcast_trainable(model))) == [("not_needed", "precision", "no fp16")]
    assert dtypes(model) == {dtype}
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_meta_model_is_upcast():
    model = tiny().to("meta")
    upcast_trainable(model)
    assert dtypes(model) == {torch.float32}


def test_running_out_of_memory_changes_nothing():
    huge = torch.ones(1).half().expand(2**58)
    model = nn.ParameterList([torch.rand(3).half(), huge])
    small = model[0].detach().clone()
    with pytest.raises(FixkitError, match="fewer parameters"):
        upcast_trainable(model)
    torch.testing.assert_close(model[0].data, small, rtol=0, atol=0)
