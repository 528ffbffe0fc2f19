"""Runs the checks and the timings, and prints each row as soon as it is known.

The output is plain ASCII of a fixed width, so that it can be pasted into a bug report.
"""

from __future__ import annotations

import collections
import contextlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import textwrap
import time
import warnings
from collections.abc import Iterator, Sequence

import torch

import fixkit
from fixkit.commands.selftest import devices, timing
from fixkit.commands.selftest.loss_checks import loss_checks, shape_of_checks
from fixkit.commands.selftest.results import Result, describe_error, dtype_name
from fixkit.commands.selftest.timing import Cell
from fixkit.commands.selftest.training_checks import training_checks
from fixkit.config.load import OVERRIDE_VARIABLES
from fixkit.faults import RAISE_VARIABLE
from fixkit.plugins import load_plugins

_WIDTH = 100
_PACKAGES = ("triton", "transformers", "liger-kernel", "cut-cross-entropy")
_CHECK_ROW = "{:10} {:38} {:8} {:>7} {:>7}  {}"
_TIMING_ROW = "{:12} {:28} {:28} {}"


def run_selftest(device_name: str | None, *, timed: bool) -> bool:
    """Print the whole report. Return False if a result is wrong, or a check raised."""
    start = time.perf_counter()
    load_plugins()
    device = devices.choose_device(device_name)
    _show_machine(device)
    with _default_settings(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = _show_checks(device)
        cells = _show_timing(device) if timed else []

    _line()
    _paragraph(f"Triton kernels: {_kernel_summary(device, results, cells)}")
    for text in dict.fromkeys(str(warning.message) for warning in caught):
        if text.startswith("fixkit: "):
            _paragraph(f"Warning: {text.removeprefix('fixkit: ')}")
    counts = collections.Counter(result.status for result in results)
    failed = sum(each.failed for each in results) + sum(each.failed for each in cells)
    _line(
        f"{'FAILED' if failed else 'PASSED'}: {counts['ok']} ok, {failed} failed, "
        f"{counts['skipped']} skipped, in {time.perf_counter() - start:.0f} s"
    )
    return not failed


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """Turn off the user's mode, TF32, the network and logs, and let fixkit's own faults raise."""
    environment, precision = dict(os.environ), torch.get_float32_matmul_precision()
    for variable in OVERRIDE_VARIABLES.values():
        os.environ.pop(variable, None)
    os.environ.update({RAISE_VARIABLE: "1", "HF_HUB_OFFLINE": "1", "KINETO_LOG_LEVEL": "6"})
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on.
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(level)
        torch.set_float32_matmul_precision(precision)
        os.environ.clear()
        os.environ.update(environment)


def _show_machine(device: torch.device) -> None:
    versions, missing = [f"torch {torch.__version__}"], []
    for name in _PACKAGES:
        try:
            versions.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
    system = f"{platform.system()} {platform.machine()}"
    _line(f"fixkit {fixkit.__version__} selftest, Python {platform.python_version()}, {system}")
    _paragraph(f"Device {device}: {devices.describe_device(device)}")
    _paragraph(f"Installed: {', '.join(versions)}")
    if missing:
        _paragraph(f"Not installed: {', '.join(missing)}")


def _show_checks(device: torch.device) -> list[Result]:
    shape = shape_of_checks(device)
    _line()
    _paragraph(f"Checks. {shape}")
    _line(_CHECK_ROW.format("Fix", "Check", "Result", "Error", "Limit", "Loss ran on"))
    results = []
    # Triton's turn comes last: after a bad kernel, nothing runs on that GPU in this process.
    for check in (*training_checks(device), *loss_checks(device, shape)):
        torch.manual_seed(0)
        result = check.outcome()
        figures = (
            "" if value is None else f"{value:.1e}" for value in (result.error, result.limit)
        )
        path = {None: "", True: "Triton", False: "torch"}[result.triton]
        _line(_CHECK_ROW.format(check.fix, check.name, result.status, *figures, path))
        _paragraph(result.note, indent=11)
        results.append(result)
    return results


def _show_timing(device: torch.device) -> list[Cell]:
    """Print the table. Return fixkit's cells."""
    dtype = torch.bfloat16 if devices.supports(device, torch.bfloat16) else torch.float16
    _line()
    try:
        shape = timing.shape_of_timing(device, dtype)
    except RuntimeError as error:
        _paragraph(f"The loss was not timed. {describe_error(error)}")
        return []
    _paragraph(f"Timing, {dtype_name(dtype)}. {shape}")
    _line("Time over the bare matmuls, peak above inputs and gradients, error against fp32")
    _line(_TIMING_ROW.format("", *(case.name for case in timing.CASES)))
    ours = []
    for name, cells in timing.time_losses(device, dtype, shape):
        _line(_TIMING_ROW.format(name, *map(_cell_text, cells)))
        notes = collections.defaultdict(list)
        for case, cell in zip(timing.CASES, cells, strict=True):
            notes[cell.note].append(case.name)
        for note, cases in notes.items():
            _paragraph(note and f"{', '.join(cases)}: {note}", indent=13)
        if name == timing.FIXKIT:
            ours = cells
    times = ("-" if cell.problem else f"{1e3 * cell.matmul_seconds:,.1f} ms" for cell in ours)
    _line(_TIMING_ROW.format("bare matmuls", *times))
    return ours


def _cell_text(cell: Cell) -> str:
    if cell.problem:
        return cell.problem.upper() if cell.failed else cell.problem
    error = max(cell.errors.values())
    if cell.failed:
        return f"WRONG, {error:.1e}"
    peak = "-" if cell.peak is None else f"{cell.peak / 2**20:,.0f} MiB"
    return f"{cell.seconds / cell.matmul_seconds:.2f}x, {peak}, {error:.1e}"


def _kernel_summary(device: torch.device, results: Sequence[Result], cells: Sequence[Cell]) -> str:
    used = [result.triton for result in results if result.triton is not None]
    used += [cell.triton for cell in cells if not cell.problem]
    if any(used):
        return f"ran in {sum(used)} of {len(used)} losses."
    if device.type != "cuda":
        return "did not run. They are for CUDA."
    if importlib.util.find_spec("triton") is None:
        return "DID NOT RUN, as triton is not installed. The slower torch path was checked."
    return "DID NOT RUN. The slower torch path was checked."


def _paragraph(text: str, indent: int = 0) -> None:
    margin = " " * indent
    for line in textwrap.wrap(text, _WIDTH - indent, break_on_hyphens=False):
        _line(margin + line)


def _line(text: str = "") -> None:
    print(text.encode("ascii", "backslashreplace").decode().rstrip(), flush=True)
