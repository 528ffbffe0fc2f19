"""Deferred logits against ordinary ones across torch's API, in a process that may crash."""

import subprocess
import sys
from pathlib import Path

import pytest

CODE = """
from tests.core.loss import api_sweep, raw_memory
raw_memory.main()
api_sweep.main(every=10)
"""


@pytest.mark.slow
def test_no_function_crashes_or_gives_another_result():
    root = Path(__file__).parents[3]
    command = [sys.executable, "-X", "faulthandler", "-c", CODE]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr[-2000:]
