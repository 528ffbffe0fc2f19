"""Finds the config in force."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pluggy

from fixkit.config.files import read_data, read_text
from fixkit.config.problems import brief
from fixkit.config.schema import Config, validate_config
from fixkit.config.section import read_from
from fixkit.errors import ConfigError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None

ENV_VARIABLE = "FIXKIT_CONFIG"
OVERRIDE_VARIABLES = {"mode": "FIXKIT_MODE", "strict": "FIXKIT_STRICT"}

_held: dict[Path, Config] = {}


def load_config(source: ConfigSource = None) -> Config:
    """Return the config that ``source`` gives: a ``Config``, a mapping or the path of a file.

    With no source, use the file that ``FIXKIT_CONFIG`` names, else ``fixkit.yaml``, else
    ``[tool.fixkit]`` in ``pyproject.toml``, else the defaults. Sources are never merged, but
    ``FIXKIT_MODE`` and ``FIXKIT_STRICT``, which ``fixkit run`` sets, outrank any of them.
    """
    return read_config(source, None)


def read_config(source: ConfigSource, plugins: pluggy.PluginManager | None) -> Config:
    """Do as ``load_config``, with the sections of ``plugins`` beside the installed ones."""
    config = read_source(source, plugins)
    for key, variable in OVERRIDE_VARIABLES.items():
        if typed := os.environ.get(variable, "").strip():
            value = getattr(validate_config({key: typed}, variable), key)
            config = config.model_copy(update={key: value})
    return config


def hold_config(file: Path, config: Config) -> None:
    """Make ``file`` read as ``config`` in this process. A file cannot hold a state dict."""
    _held.clear()
    _held[file] = config


def read_source(source: ConfigSource, plugins: pluggy.PluginManager | None) -> Config:
    """Do as ``read_config``, without the variables that outrank a config."""
    if source is None:
        source = find_config_file() or {}
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return _validate(source, "The config", None, plugins)
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"A config is a fixkit.Config, a mapping or a path, not a {type(source).__name__}."
        )
    path = Path(os.path.expanduser(source)).absolute()
    if path in _held:
        return _held[path]
    data = read_data(path)
    if (table := _tool_table(data)) is not None:
        return _validate(table, f"[tool.fixkit] in {path}", path.parent, plugins)
    if path.name == "pyproject.toml":
        raise ConfigError(f"{path} has no [tool.fixkit] table. Add one, or name another file.")
    return _validate(data, str(path), path.parent, plugins)


def find_config_file() -> Path | None:
    """Return the file that ``load_config()`` would read.

    The search goes up from the working folder, and ends at the root of the project: the first
    folder with a ``pyproject.toml`` or a ``.git``.
    """
    if named := os.environ.get(ENV_VARIABLE, "").strip():
        path = Path(os.path.expanduser(named)).absolute()
        if not os.path.exists(path):
            raise ConfigError(f"{ENV_VARIABLE} names {path}, which does not exist. Correct it.")
        return path
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in ("fixkit.yaml", "fixkit.yml"):
            if os.path.isfile(folder / name):
                return folder / name
        project = folder / "pyproject.toml"
        if os.path.isfile(project):
            # A pyproject.toml that never mentions us is not ours to find fault with.
            ours = "fixkit" in read_text(project) and _tool_table(read_data(project)) is not None
            return project if ours else None
        if os.path.exists(folder / ".git"):
            break
    return None


def _validate(
    data: Any, origin: str, folder: Path | None, plugins: pluggy.PluginManager | None
) -> Config:
    if data is not None and not isinstance(data, Mapping):
        raise ConfigError(
            f"{origin} must hold sections such as 'loss: {{chunk_tokens: 512}}', but it holds "
            f"{brief(data)}. If it is TOML, give the file the suffix .toml."
        )
    with read_from(folder):
        return validate_config(data or {}, origin, plugins)


def _tool_table(data: Any) -> Any:
    tools = data.get("tool") if isinstance(data, Mapping) else None
    return tools.get("fixkit") if isinstance(tools, Mapping) else None
