"""Runs a command so that its caller cannot tell that we stand between them."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


def run_to_end(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Return the command's exit code, or minus the signal that ended it."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console tells the command itself.
        return subprocess.call(command, env=env)

    awaited = {signal.SIGCHLD, *(signal.Signals[name] for name in _FORWARDED)}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # If ignored, it would never be pending.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def in_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.platform == "linux":  # SIGKILL cannot be forwarded, but it can be inherited.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

    child = subprocess.Popen(command, env=env, close_fds=False, preexec_fn=in_child)
    while child.poll() is None:
        number, from_keyboard = _next_signal(awaited)
        if number != signal.SIGCHLD and not from_keyboard:
            child.send_signal(number)
    return child.returncode


def exit_like(code: int) -> NoReturn:
    """End this process as ``run_to_end`` says that the command ended."""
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
