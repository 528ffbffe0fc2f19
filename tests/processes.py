"""Starts the processes of a test. Ranks talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIXKIT = [sys.executable, "-m", "fixkit"]


def run(*command, env=None, check=True, **options):
    """Run a command that can import the tests' helpers, and return its result with its text."""
    result = subprocess.run(
        [str(part) for part in command],
        env={**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "400", **(env or {})},
        capture_output=True,
        text=True,
        timeout=900,
        **options,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks():
    """Return the start of a command that runs a script on two ranks."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
