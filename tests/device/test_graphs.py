"""A step in a captured graph trains as it does without fixkit, and the report says so."""

import importlib

import pytest
import torch

import fixkit
from tests.device import monitor
from tests.device.loop import CHUNKED, Model, batch, mean_loss, outcomes, watch, weights_of
from tests.device.simulator import DEVICE, NAME


@pytest.fixture(autouse=True)
def _capturable_here(monkeypatch):
    adam = importlib.import_module("torch.optim.adam")
    monkeypatch.setattr(adam, "_get_capturable_supported_devices", lambda **_: [NAME])


def captured_run(config, warm_up, dtype):
    model = Model().to(DEVICE, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, capturable=True)
    steps, report = watch(model, optimizer, config) if config else (None, None)
    ids, labels = batch(0)

    def step():
        optimizer.zero_grad()
        loss = mean_loss(model(ids), labels)
        (steps.before_backward(loss) if steps else loss).backward()
        if steps:
            steps.after_backward()
        optimizer.step()
        if steps:
            steps.after_update()

    for _ in range(warm_up):
        step()
    with (graph := monitor.Graph()).capture():
        step()
    for index in range(1, 4):  # Each has other label tokens than the captured batch.
        torch._foreach_copy_([ids, labels], batch(index))
        graph.replay()
    if steps:
        steps.close()
    return weights_of(model), report


def test_a_captured_step_gives_the_same_weights():
    ours, report = captured_run(CHUNKED, 2, torch.float32)
    torch.testing.assert_close(ours, captured_run(None, 2, torch.float32)[0])
    assert {f.fix for f in report.findings if f.topic == "CUDA graph"} == {"loss", "health"}
    assert any("it is captured in a CUDA graph" in f.message for f in report.findings)


@pytest.mark.parametrize("bf16_updates", ["keep", "stochastic"])
def test_the_hooks_on_a_capturable_optimizer_stay_out(bf16_updates):
    config = {"loss": False, "report": False, "precision": {"bf16_updates": bf16_updates}}
    ours, report = captured_run(config, 1, torch.bfloat16)
    torch.testing.assert_close(ours, captured_run(None, 1, torch.bfloat16)[0], rtol=0, atol=0)
    assert ("precision", "precision") in outcomes(report, "warning")
    skipped = "stochastic skipped: AdamW with capturable"
    assert any(f.topic == skipped for f in report.findings) == (bf16_updates == "stochastic")


def test_a_loss_function_refuses_to_be_captured():
    model, (ids, labels) = Model().to(DEVICE), batch(0)
    with monitor.Graph().capture(), pytest.raises(fixkit.FixkitError, match="outside the graph"):
        fixkit.linear_cross_entropy(model.embed(ids), model.head.weight, labels)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_a_head_that_is_compiled_into_graphs_is_left_alone(mode, monkeypatch):
    # Inductor has no code generator for this device.
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, gm, *a, **k: gm)
    torch.compiler.reset()
    model, plain, (ids, labels) = Model().to(DEVICE), Model().to(DEVICE), batch(0)
    report = fixkit.apply(model, CHUNKED)
    mean_loss(torch.compile(model, mode=mode)(ids), labels).backward()
    mean_loss(plain(ids), labels).backward()
    torch.testing.assert_close(model.head.weight.grad.cpu(), plain.head.weight.grad.cpu())
    (finding,) = (f for f in report.findings if f.fix == "loss")
    assert finding.status == ("fixed" if mode == "default" else "not_needed")
    assert ("CUDA graphs" in finding.seen) == (mode != "default")
