"""``fixkit.enable``: what ``fixkit run`` does, in the process that calls it."""

import atexit
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from fixkit.commands.run.environment import variables_for
from fixkit.commands.run.import_hooks import watch_imports
from fixkit.config.load import ConfigSource, hold_config, read_source
from fixkit.config.schema import Config
from fixkit.config.section import Sections, Settings

_NOT_SENT = "/a state dict that only the process which called fixkit.enable has"


def enable(config: ConfigSource = None) -> None:
    """Turn fixkit on for every trainer that is built from now on, here and in child processes.

    The frameworks may be imported already. Calling it again patches nothing twice.

    Args:
        config: A ``Config``, a mapping or a path. From now on ``load_config()`` returns it. By
            default the config in force stays.
    """
    if config is None or isinstance(config, str | os.PathLike):
        file = None if config is None else Path(config)
    else:
        file = _write_for_children(read_source(config, None))
    os.environ.update(variables_for(file))
    watch_imports()


def _write_for_children(config: Config) -> Path:
    """Return a file with the keys that the user wrote. This process keeps the config itself."""
    handle, name = tempfile.mkstemp(prefix="fixkit-enable-", suffix=".json")
    file = Path(name)
    atexit.register(_remove, file, os.getpid())
    with open(handle, "w", encoding="utf-8") as stream:
        json.dump(_written_keys(config), stream, default=str)
    hold_config(file, config)
    return file


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:
        file.unlink(missing_ok=True)


def _written_keys(value: Any) -> Any:
    if isinstance(value, Settings | Sections):
        return {key: _written_keys(getattr(value, key)) for key in value.model_fields_set}
    if hasattr(value, "values") and any(hasattr(item, "shape") for item in value.values()):
        return _NOT_SENT  # A child that needs it fails to find it, and does not train without.
    return list(value) if isinstance(value, set | frozenset) else value
