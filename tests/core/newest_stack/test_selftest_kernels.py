"""The self-test says truly whether a loss ran on the Triton kernels. They are interpreted here."""

import sys

import pytest

from tests.processes import run

SCRIPT = """
import torch
from fixkit.commands.selftest.heads import Shape
from fixkit.commands.selftest.loss_checks import loss_checks
from fixkit.fixes.loss.chunked import triton_dispatch

def show():
    checks = loss_checks(torch.device("cpu"), Shape(20, 8, 50))
    result = next(check for check in checks if check.name == "linear_log_probs, fp32").outcome()
    print(result.status, result.triton)

triton_dispatch.KERNEL_DEVICES = {"cpu"}
show()

# The trial launches the kernel, which is then rejected.
trial = triton_dispatch._self_check
triton_dispatch._self_check = lambda *args: trial(*args) or "gave another loss than torch"
triton_dispatch._failures.clear()
show()
"""


@pytest.mark.slow
def test_a_kernel_that_was_only_tried_does_not_count():
    output = run(sys.executable, "-c", SCRIPT, env={"TRITON_INTERPRET": "1"}).stdout
    assert output.splitlines() == ["ok True", "ok False"]
