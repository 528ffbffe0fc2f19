"""Prints the sections of ``fixkit doctor``, and checks the frameworks, plugins and config.

A fault in one section does not hide the others. No framework is imported unless a model is named.
"""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pluggy
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

import fixkit
from fixkit.commands.doctor.shared_memory import show_shared_memory
from fixkit.commands.meta_model import quietly
from fixkit.commands.page import Page
from fixkit.config.load import ENV_VARIABLE, find_config_file, load_config
from fixkit.config.pydantic_compat import fields_of
from fixkit.config.schema import Config
from fixkit.config.section import Section
from fixkit.errors import FixkitError
from fixkit.plugins import NOT_INSTALLED, Entry, find_plugins

_TORCH = {"torch": ">=2.3"}


def run_doctor(model: str | None, config_file: Path | None, data: Path | None = None) -> bool:
    """Print every section. Return False if something was found that would stop a run."""
    page = Page()
    manager, entries = find_plugins()
    page.line(
        (f"fixkit {fixkit.__version__}", "bold"), (f" on Python {platform.python_version()}", "")
    )
    _show_frameworks(page, manager)
    healthy = _show_plugins(page, entries)
    config = _show_config(page, config_file)
    show_shared_memory(page)
    if model is not None:
        try:
            with quietly():
                from fixkit.commands.doctor.model import show_model

                healthy &= show_model(page, model, config, data)
        except FixkitError as error:
            page.heading(f"Model {model}")
            page.paragraph(str(error), "red", label="  ")
            return False
    elif data is not None:
        from fixkit.commands.doctor.data import show_data

        healthy &= show_data(page, data, None, None)
    return healthy and config is not None


def is_supported(version: str, versions: str) -> bool:
    """Whether ``version`` meets one of the specifiers. A nightly counts as its release."""
    try:
        release = Version(version).base_version
        return any(release in SpecifierSet(part) for part in versions.split(" or "))
    except (InvalidSpecifier, InvalidVersion):
        return False


def _show_frameworks(page: Page, manager: pluggy.PluginManager) -> None:
    """List each package that an adapter names, with its version and whether it is supported."""
    page.heading("Frameworks")
    answers = [_TORCH, *reversed(manager.hook.fixkit_list_frameworks())]
    missing = []
    for name, versions in (item for answer in answers for item in answer.items()):
        try:
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            missing.append(name)
            continue
        label = f"  {name:18} {version:14} "
        if is_supported(version, versions):
            page.paragraph("supported", "green", label=label)
        else:
            page.paragraph(f"not supported: install {versions}", "yellow", label=label)
    if missing:
        page.paragraph(", ".join(missing), "dim", label=f"  {'not installed':18} ")


def _show_plugins(page: Page, entries: Sequence[Entry]) -> bool:
    page.heading("Plugins")
    loaded = [entry for entry in entries if entry.error is None]
    failed = [entry for entry in entries if entry.error is not None]
    names = (e.name if e.is_ours else f"{e.name} ({e.distribution})" for e in loaded)
    page.paragraph(", ".join(names) or NOT_INSTALLED, label="  loaded  ")
    for entry in failed:
        outcome = "No run can start." if entry.is_ours else "Runs go on without it."
        text = f"{entry.name} ({entry.distribution}): {entry.reason}. {outcome}"
        page.paragraph(text, "red" if entry.is_ours else "yellow", label="  failed  ")
    return bool(loaded) and not any(entry.is_ours for entry in failed)


def _show_config(page: Page, given: Path | None) -> Config | None:
    """List every key and its value. Return the config, or None after saying what is broken."""
    page.heading("Config")
    try:
        file = given.expanduser().absolute() if given else find_config_file()
        page.paragraph(_config_source(file, given), label="  ")
        config = load_config(file)
    except FixkitError as error:
        page.paragraph(str(error), "red", label="  broken  ")
        return None
    page.paragraph(f"{config.mode}, strict={_as_yaml(config.strict)}", label=f"  {'mode':10} ")
    for name, section in config:
        if isinstance(section, Section):
            _show_section(page, name, section)
    return config


def _show_section(page: Page, name: str, section: Section) -> None:
    """Give each key that was changed a line of its own, and the others one together."""
    label, unchanged = f"  {name:10} ", []
    for key, field in fields_of(type(section)).items():
        value, default = _as_yaml(getattr(section, key)), _as_yaml(field.default)
        if not section.enabled and key != "enabled":
            continue
        if value == default:
            unchanged.append(f"{key}={value}")
        else:
            page.paragraph(f"{key}: {value} (default: {default})", "bold", label=label)
            label = " " * len(label)
    page.paragraph(" ".join(unchanged), "dim", label=label)


def _config_source(file: Path | None, given: Path | None) -> str:
    if file is None:
        return f"The defaults: no {ENV_VARIABLE}, fixkit.yaml or [tool.fixkit] was found."
    place = f"[tool.fixkit] in {file}" if file.name == "pyproject.toml" else str(file)
    if given is not None:
        return f"{place}, named by --config"
    if os.environ.get(ENV_VARIABLE, "").strip():
        return f"{place}, named by {ENV_VARIABLE}"
    return f"{place}, found from the working folder"


def _as_yaml(value: Any) -> str:
    if isinstance(value, str | Path):
        return str(value)
    return json.dumps(value, default=str, ensure_ascii=False)
