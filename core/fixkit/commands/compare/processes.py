"""Runs the command once, ends it after its last step, and leaves no process or file behind."""

import contextlib
import ctypes
import fcntl
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fixkit.commands.compare.files import FileGuard
from fixkit.commands.compare.records import FOLDER_VARIABLE, Ending, Plan, Scratch, Step
from fixkit.commands.run.launcher import die_with_parent
from fixkit.common import run_marker
from fixkit.common.text import listed, printable
from fixkit.errors import FixkitError
from fixkit.report.finding import Finding

_POLL_SECONDS = 0.25
_STRAGGLER_SECONDS = 60  # For a rank that takes no step, once another has taken its last.
_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# These free the run's shared memory once the others have gone, and then exit.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
# torch.compile starts its workers, and its test of the CPU, with a PYTHONPATH of its own.
_COMPILERS = ("/torch/_inductor/", "cdll.LoadLibrary(")


@dataclass
class Outcome:
    """One run of the command.

    Attributes:
        ranks: The steps of each rank.
        exit_code: None if the run was ended for it, for the reason in ``ending``.
        output: The last lines that it printed.
        saw_trainer: Whether fixkit was applied to anything.
    """

    ranks: dict[int, list[Step]]
    exit_code: int | None
    ending: Ending | None
    findings: list[Finding]
    output: list[str]
    saw_trainer: bool

    @property
    def steps(self) -> int:
        """How many steps all ranks made."""
        return min(map(len, self.ranks.values()), default=0)


class Interrupted(BaseException):
    """``fixkit compare`` got the signal that is its argument."""


def run_once(command: Sequence[str], env: Mapping[str, str], folder: Path, plan: Plan) -> Outcome:
    """Run the command with ``folder`` as its scratch folder."""
    scratch = Scratch(folder)
    scratch.write_plan(plan)
    env = {**env, FOLDER_VARIABLE: str(folder), run_marker.FOLDER_VARIABLE: str(folder)}
    if sys.platform == "linux":  # Orphans, such as the workers of a dead launcher, come to us.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with scratch.lock.open("wb") as lock, scratch.output.open("ab") as log, _signals() as received:
        fcntl.flock(lock, fcntl.LOCK_EX)
        others = set(psutil.Process().children())  # Such as the tee of a shell's >(tee log).
        try:
            # In a session of its own it gets no Ctrl-C, on which a script may save.
            child = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        except OSError as error:
            raise FixkitError(
                f"cannot run {command[0]!r}: {error.strerror}. Check the command and PATH."
            ) from None
        try:
            ending = _wait(child, scratch, received, others)
        finally:
            _kill_descendants(others)
            if left := FileGuard(scratch.files).remove_new_files():
                seen = f"left in place, as another program may have made them: {listed(left)}"
                print(f"fixkit: {printable(seen)}", file=sys.stderr)
    output = _last_lines(scratch.output)
    if ending == "fault":
        raise FixkitError("\n".join(["cannot measure this run, so it cannot tell.", *output]))
    return Outcome(
        scratch.steps(),
        None if ending else child.returncode,
        ending,
        scratch.findings(),
        output,
        (folder / run_marker.MARKER).exists(),
    )


@contextlib.contextmanager
def _signals() -> Iterator[list[int]]:
    """Hold signals back until the block has cleaned up. One that is ignored stays so."""
    received: list[int] = []
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _SIGNALS
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])


def _wait(
    child: subprocess.Popen[bytes],
    scratch: Scratch,
    received: list[int],
    others: set[psutil.Process],
) -> Ending | None:
    """Wait until the command exits, or all its ranks wait to be ended. Return why they do."""
    first_ended = None
    while not received and child.poll() is None:
        time.sleep(_POLL_SECONDS)
        _refuse_unguarded(scratch, _descendants(others))
        ended = [progress for progress in scratch.progress().values() if progress.ending]
        if any(progress.ending == "fault" for progress in ended):
            return "fault"
        if ended:
            first_ended = first_ended or time.monotonic()
            is_late = time.monotonic() - first_ended > _STRAGGLER_SECONDS
            if is_late or len({progress.rank for progress in ended}) >= ended[0].world_size:
                return ended[0].ending
    return None


def _descendants(others: set[psutil.Process]) -> list[psutil.Process]:
    """Return the processes below this one, parents first, without ``others`` and theirs."""
    theirs = set(others)
    for other in others:
        with contextlib.suppress(psutil.Error):
            theirs.update(other.children(recursive=True))
    return [one for one in psutil.Process().children(recursive=True) if one not in theirs]


def _refuse_unguarded(scratch: Scratch, processes: list[psutil.Process]) -> None:
    """Raise if a Python that fixkit did not reach has loaded torch: it would train to the end."""
    for process in processes:
        if scratch.has_checked_in(process.pid):
            continue
        with contextlib.suppress(psutil.Error, AttributeError):  # Gone; no maps on macOS.
            if not Path(process.exe()).name.startswith("python"):
                continue
            words, parent = process.cmdline(), process.parent()
            if parent is None or words == parent.cmdline():  # A fork that is about to exec.
                continue
            if any(mark in word for mark in _COMPILERS for word in words):
                continue
            has_torch = any("libtorch" in region.path for region in process.memory_maps())
            if has_torch and not scratch.has_checked_in(process.pid):
                raise FixkitError(
                    f"cannot reach {' '.join(words)[:200]!r}, so it was ended before it could "
                    "train or save. Install fixkit in that Python, start it without -I, -E or -S, "
                    "and add to PYTHONPATH in place of replacing it."
                )


def _kill_descendants(others: set[psutil.Process]) -> None:
    """SIGKILL runs no ``finally``, ``atexit`` or handler. Parents go first, so none restarts."""
    deadline = time.monotonic() + 2
    while processes := _descendants(others):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                is_cleaner = any(name in " ".join(process.cmdline()) for name in _CLEANERS)
                if not is_cleaner or time.monotonic() > deadline:
                    process.kill()
        psutil.wait_procs(processes, timeout=_POLL_SECONDS)
        if time.monotonic() > deadline + 60:
            pids = ", ".join(str(process.pid) for process in processes)
            raise FixkitError(f"these processes of the command do not end: {pids}. Check them.")


def _last_lines(file: Path) -> list[str]:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - (1 << 16), 0))
        text = stream.read().decode(errors="replace")
    # A progress bar draws its line again after a carriage return.
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n") if line.strip()]
    # torchrun's own traceback and table come last, and say less than the worker's error.
    ours = (i for i, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line)
    return lines[: next(ours, 0) or None][-20:]
