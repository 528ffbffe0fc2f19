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

from fixkit.common.run_marker import FOLDER_VARIABLE, MARKER
from fixkit.common.text import printable
from fixkit.config.load import ENV_VARIABLE, find_config_file, load_config
from fixkit.plugins import load_plugins

_STARTUP = Path(__file__).with_name("startup")
_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1

_NO_TRAINER = (
    "no trainer was seen in this command. fixkit run knows HF Trainer, Accelerate, Composer, "
    "Lightning, Fabric and Ludwig; in any other loop, call fixkit.apply(model). It cannot reach a "
    "Python that is started with -I, -E or -S, or with PYTHONPATH replaced."
)


def launch(command: Sequence[str], config: Path | None) -> NoReturn:
    """Run ``command`` with fixkit on, and exit as it does. A bad config is refused first."""
    config = config.expanduser().absolute() if config else find_config_file()
    load_config(config)
    load_plugins()
    if command[0].endswith(".py") and os.path.isfile(command[0]) and not shutil.which(command[0]):
        command = [sys.executable, *command]

    env = dict(os.environ)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), env.get("PYTHONPATH")]))
    if config is not None:
        env[ENV_VARIABLE] = str(config)  # The command may change its working folder.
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
            _print_error(_NO_TRAINER)
    _exit_like_child(code)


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
        if sys.platform == "linux":  # SIGKILL cannot be forwarded, but it can be inherited.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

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
