from types import SimpleNamespace

import pytest
import torch

from fixkit.commands.selftest import devices, heads, loss_checks, timing
from fixkit.commands.selftest.command import run_selftest
from tests.device import simulator


@pytest.mark.slow
def test_the_selftest_passes_on_a_device_that_is_not_the_first(monkeypatch, capsys):
    monkeypatch.setattr(heads, "_DIVISORS", (64,))
    monkeypatch.setattr(timing, "_ROUNDS", (1, 1))
    monkeypatch.setattr(loss_checks, "DTYPES", (torch.float32, torch.bfloat16))
    monkeypatch.setattr(devices, "gc", SimpleNamespace(collect=lambda: None))  # Most of the time.
    with getattr(torch, simulator.NAME).device(simulator.DEVICE):  # It selects its own.
        passed = run_selftest(simulator.OTHER_DEVICE, timed=True)
    output = capsys.readouterr().out
    assert passed, output
    assert " 0 skipped" in output, output
