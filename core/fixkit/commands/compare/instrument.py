"""Runs at the start of each Python process under ``fixkit compare``. It imports no framework."""

import atexit
import fcntl
import functools
import os
import random
import threading
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from fixkit.commands.compare.files import FileGuard
from fixkit.commands.compare.records import FOLDER_VARIABLE, Scratch


def instrument_process() -> None:
    """Guard the files, seed the generators, and record the steps and the findings."""
    scratch = Scratch(os.environ[FOLDER_VARIABLE])
    if scratch.plan().is_baseline:
        os.environ["FIXKIT_MODE"] = "observe"  # For a command that turns fixkit on itself.
    FileGuard(scratch.files).install()
    findings = _Findings(scratch)
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK", "")
    seed = int(rank) if rank.isdigit() else 0

    def on_torch(torch: ModuleType) -> None:
        from fixkit.commands.compare.recorder import StepRecorder

        torch.manual_seed(seed)
        wait = functools.partial(_wait_to_be_ended, scratch)
        StepRecorder(scratch, on_step=findings.write, stop=wait).install()
        threading.Thread(target=wait, daemon=True).start()

    def on_composer(reproducibility: Any) -> None:
        reproducibility.get_random_seed = lambda: 0  # A Trainer with no seed takes the time.

    random.seed(seed)
    os.register_at_fork(after_in_child=lambda: random.seed(seed))  # Python has just reseeded it.
    wrapt.register_post_import_hook(lambda module: module.seed(seed), "numpy.random")
    wrapt.register_post_import_hook(on_composer, "composer.utils.reproducibility")
    wrapt.register_post_import_hook(on_torch, "torch")
    wrapt.register_post_import_hook(findings.follow, "fixkit.report.report")
    os.register_at_fork(after_in_child=scratch.check_in)
    scratch.check_in()


def _wait_to_be_ended(scratch: Scratch) -> NoReturn:
    """Wait for ``fixkit compare`` to kill this process, and end it if that has died itself.

    A rank that exited at once would fail the ranks that are still in their step, and its launcher
    would start them again.
    """
    try:
        with scratch.lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
    finally:
        os._exit(1)


class _Findings:
    """Copies the findings of this process's reports to the scratch folder."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._reports: dict[int, Any] = {}
        self._writing = threading.Lock()

    def follow(self, module: ModuleType) -> None:
        wrapt.wrap_function_wrapper(module, "Report.add", self._add)
        atexit.register(self.write)

    def write(self) -> None:
        # Reading a report adds what its workers found.
        if self._reports and self._writing.acquire(blocking=False):
            try:
                reports = list(self._reports.values())
                self._scratch.write_findings([one for each in reports for one in each.findings])
            finally:
                self._writing.release()

    def _add(self, add: Any, report: Any, args: Any, kwargs: Any) -> None:
        self._reports[id(report)] = report
        try:
            add(*args, **kwargs)
        finally:
            if any(finding.status == "stopped" for finding in args):
                self.write()  # A launcher may kill this rank before it exits.
