"""Stochastic rounding and 8-bit state on an accelerator."""

import functools

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fixkit.fixes.precision import torchao_adam
from tests.device import monitor
from tests.device.loop import CHUNKED, Model, assert_syncs, outcomes, train, watch
from tests.device.simulator import DEVICE, OTHER_DEVICE

BOTH = {**CHUNKED, "precision": {"bf16_updates": "stochastic", "optimizer_state": "8bit"}}
EIGHT_BIT = {**CHUNKED, "precision": {"optimizer_state": "8bit"}}


def test_8_bit_state_follows_adam_with_no_sync():
    with monitor.as_on_mps():
        ours = train(Model(64).to(DEVICE), config=EIGHT_BIT, make=torch.optim.AdamW)
    unpatched = train(Model(64), config=None, make=torch.optim.AdamW).weights["head.weight"]
    moved = unpatched - Model(64).head.weight
    assert (ours.weights["head.weight"] - unpatched).norm() < 0.05 * moved.norm()
    assert ("precision", "precision.optimizer_state") in outcomes(ours.report, "fixed")
    assert_syncs(ours.syncs, 1)


def test_replicas_round_alike_and_the_scripts_random_numbers_are_kept():
    def run(seed, device):
        model = Model().to(device, torch.bfloat16)
        torch.manual_seed(seed)
        before = torch.sim.get_rng_state(device)
        with monitor.as_on_mps():
            weights = train(model, config=BOTH, updates=2, make=torch.optim.AdamW).weights
        assert torch.equal(torch.sim.get_rng_state(device), before)
        return weights

    torch.testing.assert_close(run(1, DEVICE), run(2, OTHER_DEVICE), rtol=0, atol=0)


def test_a_schedule_of_every_hyperparameter_compiles_once(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torchao_adam, "_can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    torch.compiler.reset()

    def movement(config):
        torch.manual_seed(0)
        layer = torch.nn.Linear(64, 64, bias=False).to(DEVICE)
        before, optimizer = layer.weight.detach().clone(), torch.optim.AdamW(layer.parameters())
        if config:
            watch(layer, optimizer, config)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
        for step in range(6):
            optimizer.param_groups[0].update(weight_decay=step / 2, eps=10.0 ** -(step + 1))
            layer.weight.grad = torch.randn_like(layer.weight)
            optimizer.step()
            schedule.step()
        return (layer.weight - before).cpu()

    unpatched, ours = movement(None), movement(EIGHT_BIT)
    assert 0 < (ours - unpatched).norm() < 0.05 * unpatched.norm()
    assert counter.frame_count == 1
