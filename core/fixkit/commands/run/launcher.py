"""Sets up the environment that turns fixkit on in every Python process under a command."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fixkit.commands.run.process import exit_like, run_to_end
from fixkit.common.run_marker import FOLDER_VARIABLE, MARKER
from fixkit.common.text import printable
from fixkit.config.load import ENV_VARIABLE, find_config_file, load_config
from fixkit.plugins import load_plugins

_STARTUP = Path(__file__).with_name("startup")

_NO_TRAINER = (
    "no trainer was seen in this command. fixkit run knows HF Trainer, Accelerate, Composer, "
    "Lightning, Fabric and Ludwig; in any other loop, call fixkit.apply(model). It cannot reach a "
    "Python that is started with -I, -E or -S, or with PYTHONPATH replaced."
)


def launch(command: Sequence[str], config: Path | None) -> NoReturn:
    """Run ``command`` with fixkit on, and end as it ends. A bad config stops it from starting."""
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
        folder = env.setdefault(FOLDER_VARIABLE, folder)  # Under another fixkit run, share its.
        try:
            code = run_to_end(command, env)
        except OSError as error:
            _say(f"cannot run {command[0]!r}: {error.strerror}. Check the command and PATH.")
            sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
        if not Path(folder, MARKER).exists():
            _say(_NO_TRAINER)
    exit_like(code)


def _say(message: str) -> None:
    print(f"fixkit: {printable(message)}", file=sys.stderr, flush=True)
