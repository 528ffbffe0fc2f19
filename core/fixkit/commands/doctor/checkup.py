"""The sections of ``fixkit doctor``, in order. A fault in one does not hide the others."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from pathlib import Path

import fixkit
from fixkit.commands.doctor.frameworks import show_frameworks
from fixkit.commands.doctor.settings import show_config
from fixkit.commands.doctor.shared_memory import show_shared_memory
from fixkit.commands.page import Page
from fixkit.commands.plan.models import quietly
from fixkit.errors import FixkitError
from fixkit.plugins import NOT_INSTALLED, Entry, find_plugins


def check_up(model: str | None, config_file: Path | None) -> bool:
    """Print every section. Return False if something was found that would stop a run."""
    page = Page()
    manager, entries = find_plugins()
    page.line(
        (f"fixkit {fixkit.__version__}", "bold"), (f" on Python {platform.python_version()}", "")
    )
    show_frameworks(page, manager)
    healthy = _show_plugins(page, entries)
    config = show_config(page, config_file)
    show_shared_memory(page)
    if model is not None:
        try:
            with quietly():
                from fixkit.commands.doctor.preview import show_model

                healthy &= show_model(page, model, config)
        except FixkitError as error:
            page.heading(f"Model {model}")
            page.paragraph(str(error), "red", label="  ")
            return False
    return healthy and config is not None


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
