"""What ``fixkit compare`` reads of a step on an accelerator."""

import sys

import numpy as np
import pytest
import torch

from fixkit.commands.compare import recorder, summaries
from fixkit.commands.compare.records import Plan, Scratch
from tests.device import monitor
from tests.device.simulator import OTHER_DEVICE


@pytest.mark.parametrize("size", [5, 5000])
def test_a_summary_does_not_depend_on_the_device(size):
    values = torch.randn(size).bfloat16()
    here, there = (summaries.summarize(values.to(device)) for device in ("cpu", OTHER_DEVICE))
    for name, value in vars(here).items():
        np.testing.assert_allclose(getattr(there, name), value)


def test_a_captured_step_ends_the_comparison(tmp_path, capsys):
    (scratch := Scratch(tmp_path)).write_plan(Plan(steps=3, is_baseline=True))
    steps = recorder.StepRecorder(scratch, on_step=lambda: None, stop=sys.exit)
    optimizer = torch.optim.SGD([torch.ones(2, device=OTHER_DEVICE, requires_grad=True)])
    with monitor.Graph().capture(), pytest.raises(SystemExit):
        steps._before_step(optimizer, (optimizer,), {})
    assert [progress.ending for progress in scratch.progress().values()] == ["fault"]
    assert "CUDA graph" in capsys.readouterr().err


def test_tf32_is_seen_where_it_was_set_as_transformers_sets_it(monkeypatch):
    assert not recorder._matmuls_use_tf32()
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert recorder._matmuls_use_tf32()
