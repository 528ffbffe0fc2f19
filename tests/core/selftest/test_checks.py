"""Each check notices a fault that is planted in its fix."""

import importlib.util

import pytest
import torch

from fixkit.commands.selftest import training_checks as training_module
from fixkit.commands.selftest.heads import Shape
from fixkit.commands.selftest.loss_checks import loss_checks
from fixkit.commands.selftest.results import compare
from fixkit.commands.selftest.training_checks import training_checks
from fixkit.fixes.collate import padding, rescue
from fixkit.fixes.collate.packing import batch
from fixkit.fixes.collate.packing.layout import PackedRows
from fixkit.fixes.health.monitor import HealthWatcher
from fixkit.fixes.init import load
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.deferred import install
from fixkit.fixes.loss.gradients import AccumulatedGrads
from fixkit.fixes.precision import buffers
from fixkit.fixes.precision import plugin as precision_plugin
from fixkit.fixes.tokenizer import embeddings

CPU = torch.device("cpu")
CHECKS = {c.name: c for c in (*training_checks(CPU), *loss_checks(CPU, Shape.of_llama(5120, 64)))}
LOSSES = [name for name in CHECKS if name.startswith(("deferred", "linear_"))]
needs_transformers = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="needs transformers"
)


def outcome(name):
    torch.manual_seed(0)
    return CHECKS[name].outcome()


def nothing(*args, **kwargs):
    return None


def then(function, change):
    return lambda *args, **kwargs: change(function(*args, **kwargs))


@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_that_is_a_few_percent_off_is_wrong(name, monkeypatch):
    gain = Transform.gain.fget
    monkeypatch.setattr(Transform, "gain", property(lambda self: 1.03 * gain(self)))
    result = outcome(name)
    assert (result.status, result.error) == ("WRONG", pytest.approx(0.03, rel=0.2))
    assert "gradient" in result.note


def labels_filled_with_zero(policy, pad_ragged, fill, *args, settings=rescue.RescueSettings):
    return settings(policy, pad_ragged, {**fill, "labels": 0}, *args)


def with_buffers_zeroed(model, *args, load=load.load_weights, **kwargs):
    load(model, *args, **kwargs)
    for buffer in model.buffers():
        buffer.zero_()


FAULTS = {
    "token-weighted accumulation": (AccumulatedGrads, "multiply", nothing),
    "fp16 with a scaler": (buffers._Recomputer, "exact_values", lambda *_: {}),
    "load into a meta model": (training_module, "load_weights", with_buffers_zeroed),
    "Collator": (padding, "_stacked", then(padding._stacked, torch.relu)),
    "samples that do not stack": (rescue, "RescueSettings", labels_filled_with_zero),
    "a healthy run has no warning": (HealthWatcher, "after_update", nothing),
    "zero weights stop the run": (HealthWatcher, "after_update", nothing),
}
LLAMA_FAULTS = {
    "load into a meta Llama": FAULTS["load into a meta model"],
    "no pad token, added tokens": (
        embeddings,
        "_mean_along",
        then(embeddings._mean_along, torch.zeros_like),
    ),
    "Collator(pack=True)": (batch, "_predicts_next", nothing),
    "collate.pack": (PackedRows, "unpack", then(PackedRows.unpack, lambda t: 2 * t - t.detach())),
}


@pytest.mark.parametrize(
    "name", [*FAULTS, *(pytest.param(name, marks=needs_transformers) for name in LLAMA_FAULTS)]
)
def test_a_fault_in_a_fix_fails_its_check(name, monkeypatch):
    monkeypatch.setattr(*{**FAULTS, **LLAMA_FAULTS}[name])
    assert outcome(name).status == "WRONG"


def test_without_the_upcast_the_scaler_raises(monkeypatch):
    monkeypatch.setattr(precision_plugin, "_selections", lambda run: [])
    result = outcome("fp16 with a scaler")
    assert result.status == "ERROR"
    assert "Attempting to unscale FP16 gradients" in result.note


def test_a_loss_that_was_not_chunked_is_skipped_and_not_ok(monkeypatch):
    monkeypatch.setattr(install, "defer_logits", nothing)
    assert outcome("deferred cross-entropy, fp32").status == "skipped"


@pytest.mark.parametrize(
    "actual", [None, torch.ones(3), torch.tensor([1.0, torch.nan]), torch.tensor([1.0, torch.inf])]
)
def test_a_missing_misshapen_or_non_finite_tensor_is_wrong(actual):
    expected = {"right": torch.ones(2), "other": torch.ones(2)}
    assert compare({"right": torch.ones(2), "other": actual}, expected).status == "WRONG"


def test_two_runs_that_did_not_move_do_not_agree():
    assert compare({"update": torch.zeros(2)}, {"update": torch.zeros(2)}).status == "WRONG"
