"""How the benchmarks measure time and peak memory. Measuring a CPU's memory needs Linux."""

import ctypes
import gc
import time
from collections.abc import Callable
from pathlib import Path

import torch

MIB = 1 << 20


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return how long ``work`` takes."""
    _wait_for_gpu()
    start = clock()
    work()
    _wait_for_gpu()
    return clock() - start


def peak_above_rest(work: Callable[[], object], device: str = "cpu") -> int:
    """Return how many bytes above its size at the start the process reaches during ``work``."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        rest = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - rest
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is still resident would hide new use.
    Path("/proc/self/clear_refs").write_text("5")
    rest = _status("VmRSS")
    work()
    return _status("VmHWM") - rest


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
