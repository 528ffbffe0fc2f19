import torch
from torch import nn

from fixkit.fixes.precision.upcast import upcast_trainable
from tests.core.health.loop import outcome


class Rotary(nn.Module):
    def __init__(self, width, base=10_000, remember=True):
        super().__init__()
        self.width = width
        if remember:
            self.base = base
        self.register_buffer("inv_freq", base ** -(torch.arange(width) / width), persistent=False)
        self.register_buffer("mask", torch.ones(width), persistent=False)


def rounded(**arguments):
    return nn.ModuleDict({"layer": nn.Linear(2, 2), "rotary": Rotary(8, **arguments)}).half()


def test_a_rounded_buffer_gets_its_exact_values():
    model, exact = rounded(base=500), Rotary(8, 500).inv_freq
    assert not torch.equal(model.rotary.inv_freq.float(), exact)
    (finding,) = upcast_trainable(model)
    torch.testing.assert_close(model.rotary.inv_freq, exact, rtol=0, atol=0)
    assert "inv_freq" in finding.done
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_buffer_that_cannot_be_recomputed_keeps_its_values_and_is_named():
    model = rounded(base=500, remember=False)
    before = model.rotary.inv_freq.float()
    (finding,) = upcast_trainable(model)
    assert torch.equal(model.rotary.inv_freq, before)
    assert "inv_freq" in finding.done
    assert "mask" not in finding.done


def test_a_fault_in_recomputing_leaves_a_model_that_runs(monkeypatch):
    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr("fixkit.fixes.precision.buffers._may_be_rounded", lambda _: 1 / 0)
    model = rounded()
    fixed, fault = upcast_trainable(model)
    assert fixed.status == "fixed"
    assert outcome(fault) == ("warning", "precision", "fault: recomputed buffers")
    assert model.rotary.inv_freq.dtype == model.layer.weight.dtype == torch.float32


def test_the_switch_keeps_the_rounded_values():
    model = rounded()
    before = model.rotary.inv_freq.float()
    assert len(upcast_trainable(model, exact_buffers=False)) == 1
    assert torch.equal(model.rotary.inv_freq, before)


def test_a_frozen_teacher_keeps_its_buffers():
    model = nn.ModuleDict({"student": rounded(), "teacher": rounded().requires_grad_(False)})
    upcast_trainable(model)
    assert model.student.rotary.inv_freq.dtype == torch.float32
    assert {buffer.dtype for buffer in model.teacher.buffers()} == {torch.float16}


def test_the_scales_of_a_quantised_layer_stay():
    model = rounded()
    model.packed = nn.Module()
    model.packed.register_buffer("qweight", torch.zeros(2, 2, dtype=torch.int32))
    model.packed.register_buffer("scales", torch.rand(2).half())
    upcast_trainable(model)
    assert model.packed.scales.dtype == torch.float16
