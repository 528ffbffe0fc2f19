"""Runs a command with fixkit on in each Python process, forwarding signals and the exit code."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from fixkit.commands.run.environment import variables_for
from fixkit.common.run_marker import FOLDER_VARIABLE, MARKER
from fixkit.common.text import printable
from fixkit.config.load import OVERRIDE_VARIABLES
from fixkit.config.schema import validate_config

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1

NO_TRAINER = (
    "no trainer was seen in this command, and no loop that trains a language model. For another "
    "kind of model, call fixkit.apply(model). fixkit run cannot reach a Python that is started "
    "with -I, -E or -S, or with PYTHONPATH replaced."
)


def launch(
    command: Sequence[str], config: Path | None, mode: str | None = None, strict: bool | None = None
) -> NoReturn:
    """Run ``command`` with fixkit on, and exit as it does. A bad config is refused first."""
    if mode is not None:
        os.environ[OVERRIDE_VARIABLES["mode"]] = validate_config({"mode": mode}, "--mode").mode
    if strict is not None:
        os.environ[OVERRIDE_VARIABLES["strict"]] = str(strict).lower()
    env = {**os.environ, **variables_for(config)}
    command = with_interpreter(command)
    with tempfile.TemporaryDirectory(prefix="fixkit-run-") as folder:
        folder = env.setdefault(FOLDER_VARIABLE, folder)  # Nested runs use the outer one's.
        try:
            code = _run_child(command, env)
        except OSError as error:
            _print_error(
                f"cannot run {command[0]!r}: {error.strerror}. Check the command and PATH."
            )
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        if not Path(folder, MARKER).exists():
            _print_error(NO_TRAINER)
    _exit_like_child(code)


def with_interpreter(command: Sequence[str]) -> list[str]:
    """Return the command, with this Python before a script that is named alone."""
    first = command[0]
    is_script = first.endswith(".py") and os.path.isfile(first) and not shutil.which(first)
    return [sys.executable, *command] if is_script else list(command)


def die_with_parent() -> None:
    """In a child, on Linux: SIGKILL cannot be forwarded, but it can be inherited."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _print_error(message: str) -> None:
    print(f"fixkit: {printable(message)}", file=sys.stderr, flush=True)


def _run_child(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Return the command's exit code, or minus the signal that ended it."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the command itself.
        return subprocess.call(command, env=env)

    awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in _FORWARDED)}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # If ignored, it would never be pending.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        die_with_parent()

    child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=in_child)
    while child.poll() is None:
        number, from_keyboard = _next_signal(awaited)
        if number != signal.SIGCHLD and not from_keyboard:
            child.send_signal(number)
    return child.returncode


def _exit_like_child(code: int) -> NoReturn:
    """End this process with the command's exit code, or by the signal that ended it."""
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)


def _next_signal(awaited: set[signal.Signals]) -> tuple[int, bool]:
    """Wait for a signal. The terminal sends Ctrl-C to the command too, and once is enough."""
    keys = (signal.SIGINT, signal.SIGQUIT)
    if sys.platform == "linux":
        info = signal.sigwaitinfo(awaited)
        return info.si_signo, info.si_signo in keys and info.si_code == _SI_KERNEL
    number = signal.sigwait(awaited)
    return number, number in keys and os.isatty(0)
