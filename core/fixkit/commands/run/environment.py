"""The environment variables that turn fixkit on in a Python process. ``startup/`` reads them."""

import os
import sys
from pathlib import Path

from fixkit.commands.run.import_hooks import watched_modules
from fixkit.config.load import ENV_VARIABLE, find_config_file, load_config

WATCHED_VARIABLE = "FIXKIT_WATCHED_MODULES"

_STARTUP = str(Path(__file__).with_name("startup"))


def variables_for(config: Path | None) -> dict[str, str]:
    """Return the variables to add, for this config file or else the one that is found.

    Raises:
        FixkitError: If the config is bad, or the plugins do not load.
    """
    config = config.expanduser().absolute() if config else find_config_file()
    load_config(config)
    names = watched_modules()
    path = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in path.split(os.pathsep):
        path = os.pathsep.join(filter(None, [_STARTUP, path]))
    variables = {"PYTHONPATH": path}
    # Without the names a process starts fixkit at once. It must, if fixkit may import one of them.
    if not any(name.partition(".")[0] in sys.stdlib_module_names for name in names):
        variables[WATCHED_VARIABLE] = " ".join(names)
    if config is not None:
        variables[ENV_VARIABLE] = str(config)  # The command may change its working folder.
    return variables
