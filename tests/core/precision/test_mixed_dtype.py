"""A model still runs, with the right gradients, whichever part of it was upcast."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn

from fixkit.fixes.precision.upcast import upcast_trainable
from tests.core.precision.models import IDS, assert_as_close_as_fp16, gradient, tiny, train_only

PARTS = ["", "embed", "norm", "blocks.1", "head", "bias", "weight", "out_proj", "in_proj"]


def modes():
    return torch.overrides._get_current_function_mode_stack()


def test_upcasting_a_part_by_hand_breaks_the_model():
    model = tiny()
    model.head.float()
    with pytest.raises(RuntimeError, match="dtype"):
        model(IDS)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("part", PARTS)
def test_gradients_match_fp32(part, autocast, reentrant):
    model, unpatched, exact = tiny(part), tiny(part), tiny(part).float()
    upcast_trainable(model)
    model.reentrant = reentrant
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        loss = model(IDS)
    assert_as_close_as_fp16(
        gradient(model, loss), gradient(unpatched, unpatched(IDS)), gradient(exact, exact(IDS))
    )
    assert all((p.dtype == torch.float32) == p.requires_grad for p in model.parameters())
    assert not modes()


@pytest.mark.parametrize("part", PARTS)
def test_evaluation_runs_under_bf16_autocast_and_without(part):
    model = tiny(part).eval()
    upcast_trainable(model)
    for context in (contextlib.nullcontext(), torch.autocast("cpu", torch.bfloat16)):
        with torch.inference_mode(), context:
            assert model(IDS).isfinite()


def test_no_fp32_copy_of_a_frozen_matrix_is_kept_for_backward():
    model = tiny("embed")
    upcast_trainable(model)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(IDS)
    assert {x.dtype for x in saved if sorted(x.shape) == [16, 32]} == {torch.float16}


@pytest.mark.parametrize("part", ["", "decoder", "norm", "bias"])
def test_fp16_inputs_and_masks_are_still_accepted(part):
    torch.manual_seed(0)
    model = train_only(nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True).half(), part)
    unpatched, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    x, mask = torch.randn(2, 5, 8).half(), torch.full((5, 5), -1e4).triu(1).half()
    upcast_trainable(model)
    assert_as_close_as_fp16(
        model(x, tgt=x, tgt_mask=mask),
        unpatched(x, tgt=x, tgt_mask=mask),
        exact(x.float(), tgt=x.float(), tgt_mask=mask.float()),
    )
    assert model.encoder(x).isfinite().all()


@pytest.mark.parametrize("part", ["", "0.", "1.", "2.", "bias"])
def test_batch_norm_keeps_updating_its_statistics(part):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)).half()
    upcast_trainable(train_only(model, part))
    model(torch.randn(3, 2, 5).half()).sum().backward()
    assert model[1].running_mean.abs().sum() > 0


@pytest.mark.parametrize("part", ["", "bias", "_l1", "_l0"])
def test_a_recurrent_layer_runs(part):
    model = train_only(nn.GRU(4, 4, 2).half(), part)
    upcast_trainable(model)
    assert gradient(model, model(torch.ones(3, 2, 4).half())[0].sum()).abs().sum() > 0


def test_a_write_in_place_reaches_the_original_tensor():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.expert = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, filled):
            total, indices = torch.zeros_like(x), torch.tensor([1, 0])
            filled.append(self.expert(x))
            total.index_add_(0, indices, filled[0])
            return total

    model = train_only(Router().half(), "expert")
    upcast_trainable(model)
    filled = []
    assert torch.equal(model(torch.randn(2, 4).half(), filled), filled[0].flip(0).half())


@pytest.mark.parametrize("part", ["", "norm"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_model_that_is_cast_afterwards_behaves_as_without_fixkit(part, dtype):
    model = tiny(part)
    upcast_trainable(model)
    assert torch.equal(model.to(dtype)(IDS), tiny(part).to(dtype)(IDS))


@pytest.mark.parametrize("part", ["", "norm"])
def test_a_copy_uses_its_own_weights_and_a_pickle_holds_nothing_of_ours(part):
    model = tiny(part)
    upcast_trainable(model)
    loss, copied = model(IDS), copy.deepcopy(model)
    nn.init.zeros_(model.head.weight)
    assert torch.equal(copied(IDS), loss)
    assert list(model.state_dict()) == list(tiny().state_dict())

    file = io.BytesIO()
    torch.save(model, file)
    assert b"fixkit" not in file.getvalue()
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False).float()(IDS), model.float()(IDS))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_call_leaves_no_lasting_mode(error):
    def fail(*_):
        raise error

    model = tiny("norm")
    upcast_trainable(model)
    with model.head.register_forward_hook(fail), pytest.raises(error):
        model(IDS)
    if error is KeyboardInterrupt:
        model(IDS)
    assert not modes()
