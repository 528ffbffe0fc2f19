"""Chooses the device, and measures time, memory and Triton launches on it."""

from __future__ import annotations

import contextlib
import gc
import itertools
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import psutil
import torch

from fixkit.common.text import format_bytes
from fixkit.errors import FixkitError


def choose_device(name: str | None) -> torch.device:
    """Return the named device, or else the first accelerator or the CPU. It becomes current."""
    available = (kind for kind in ("cuda", "xpu") if _call(kind, "is_available"))
    name = name or next(available, "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        ones = torch.ones(1, device=name)
        ones.item()
    except Exception as error:  # A backend that torch lacks raises any of four types.
        cause = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        raise FixkitError(
            f"torch cannot use the device {name!r} ({cause}). Give --device one that it has, "
            "such as cpu, cuda or cuda:1."
        ) from error
    if ones.device.index is not None:  # Other packages launch their kernels on the current one.
        _call(ones.device.type, "set_device", ones.device.index)
    return ones.device


def describe_device(device: torch.device) -> str:
    """Return the device's name and size."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        memory = f"{format_bytes(free_bytes(device))} of {format_bytes(card.total_memory)} free"
        return f"{card.name}, compute capability {card.major}.{card.minor}, {runtime}, {memory}"
    if device.type == "cpu":
        return f"{_processor()}, threads: {torch.get_num_threads()}"
    return str(_call(device.type, "get_device_name", device.index) or _processor())


def supports(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has matmuls in ``dtype``. CUDA only emulates bf16 before Ampere."""
    if device.type == "cuda":
        return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] >= 8
    try:
        ones = torch.ones(8, 8, device=device, dtype=dtype)
        ones.mm(ones)
    except (RuntimeError, TypeError):
        return False
    return True


def free_bytes(device: torch.device) -> int:
    """Return how much memory the self-test may plan for."""
    release_memory(device)
    with contextlib.suppress(RuntimeError):  # Not every driver says.
        if (free_and_total := _call(device.type, "mem_get_info", device.index)) is not None:
            return int(free_and_total[0])
    # Running out of host memory ends the process, so leave room for plain torch's logits.
    return int(psutil.virtual_memory().available) // 3


def release_memory(device: torch.device) -> None:
    """Free what reference cycles and the device's allocator still hold."""
    if device.type != "cpu":
        gc.collect()
        _call(device.type, "empty_cache")


def seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return how long ``work`` takes, with all that it queues on the device."""
    _call(device.type, "synchronize")
    start = time.perf_counter()
    work()
    _call(device.type, "synchronize")
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """Run ``work``. Return how far torch's allocations rose, if the backend counts them."""
    gc.collect()
    if device.type == "cpu":
        # The resident size would also count what malloc has not given back, which varies.
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            work()
        events = cast(Any, profile.kineto_results).events()
        sizes = (event.nbytes() for event in events if event.name() == "[memory]")
        return int(max(itertools.accumulate(sizes), default=0))
    _call(device.type, "reset_peak_memory_stats")
    start = _call(device.type, "memory_allocated")
    work()
    peak = _call(device.type, "max_memory_allocated")
    return None if peak is None or start is None else int(peak - start)


@contextlib.contextmanager
def triton_launches() -> Iterator[list[str]]:
    """Collect the names of fixkit's Triton kernels that the block launches, in any thread.

    Run the same code once before. That imports Triton, and it is when fixkit tries each kernel on
    a few tokens, which it does even for one that it then rejects.
    """
    names: list[str] = []
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        yield names
        return
    with_grid = jit.KernelInterface.__getitem__

    def recording(kernel: Any, grid: Any) -> Any:
        function = getattr(kernel, "fn", None)
        if str(getattr(function, "__module__", "")).startswith("fixkit."):
            names.append(getattr(function, "__name__", ""))
        return with_grid(kernel, grid)

    jit.KernelInterface.__getitem__ = recording
    try:
        yield names
    finally:
        jit.KernelInterface.__getitem__ = with_grid


def _call(device_type: str, name: str, *args: object) -> Any:
    """Call a function of ``torch.cuda`` or its like. Return None if this backend has none."""
    function = getattr(getattr(torch, device_type, None), name, None)
    return None if function is None else function(*args)


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
