"""The config in force, and where it comes from."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from fixkit.commands.page import Page
from fixkit.config.load import ENV_VARIABLE, find_config_file, load_config
from fixkit.config.pydantic_compat import fields_of
from fixkit.config.schema import Config
from fixkit.config.section import Section
from fixkit.errors import FixkitError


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
    for name, section in config:
        _show_section(page, name, section)
    return config


def _show_section(page: Page, name: str, section: Section) -> None:
    """Give each key that was changed a line of its own, and the others one together."""
    label, unchanged = f"  {name:10} ", []
    for key, field in fields_of(type(section)).items():
        value, usual = _yaml(getattr(section, key)), _yaml(field.default)
        if not section.enabled and key != "enabled":
            continue
        if value == usual:
            unchanged.append(f"{key}={value}")
        else:
            page.paragraph(f"{key}: {value} (default: {usual})", "bold", label=label)
            label = " " * len(label)
    page.paragraph(" ".join(unchanged), "dim", label=label)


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
