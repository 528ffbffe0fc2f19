"""The config in force, and where it comes from."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from fixkit.config.schema import Config
from fixkit.config.sources import ENV_VARIABLE, find_config_file, load_config
from fixkit.errors import FixkitError
from fixkit.render import Page


def show_config(page: Page, given: Path | None) -> Config | None:
    """List every key and its value. Return the config, or None after saying what is broken."""
    page.heading("Config")
    try:
        file = given.expanduser().absolute() if given else find_config_file()
        page.paragraph(_origin(file, given), label="  ")
        config = load_config(file)
    except FixkitError as error:
        page.paragraph(str(error), "red", label="  broken  ")
        return None
    defaults = Config().model_dump()
    for section, values in config.model_dump().items():
        label = f"  {section:11}"
        for key, value in values.items() if values["enabled"] else [("enabled", False)]:
            usual = defaults[section][key]
            if value != usual:
                page.paragraph(
                    f"{key}: {_yaml(value)} (default: {_yaml(usual)})", "bold", label=label
                )
                label = " " * len(label)
        rest = [
            f"{key}={_yaml(value)}"
            for key, value in values.items()
            if values["enabled"] and value == defaults[section][key]
        ]
        page.paragraph(" ".join(rest), "dim", label=label)
    return config


def _origin(file: Path | None, given: Path | None) -> str:
    if file is None:
        return f"The defaults: no {ENV_VARIABLE}, fixkit.yaml or [tool.fixkit] was found."
    place = f"[tool.fixkit] in {file}" if file.name == "pyproject.toml" else str(file)
    if given is not None:
        return f"{place}, named by --config"
    if os.environ.get(ENV_VARIABLE, "").strip():
        return f"{place}, named by {ENV_VARIABLE}"
    return f"{place}, found from the working folder"


def _yaml(value: Any) -> str:
    if isinstance(value, str | Path):
        return str(value)
    return json.dumps(value, default=str, ensure_ascii=False)
