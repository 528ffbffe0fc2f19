"""Finds the fixes and adapters that are installed."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

from fixkit import hookspecs
from fixkit.errors import FixkitError
from fixkit.findings import Finding

if TYPE_CHECKING:
    from fixkit.run import Run

NOT_INSTALLED = (
    "No fixes were found: fixkit is importable but not installed, so its entry points are "
    "missing. Run `pip install .` in the clone."
)


@dataclass(frozen=True)
class Entry:
    """An entry point of the group ``fixkit``, and what its import raised, if anything."""

    name: str
    distribution: str
    error: BaseException | None = None

    @property
    def is_ours(self) -> bool:
        """Whether it comes with fixkit, so that no run may go without it."""
        return self.distribution == "fixkit"

    @property
    def reason(self) -> str:
        """Why it did not load."""
        return f"{type(self.error).__name__}: {self.error}".rstrip(". :")


class _Failures:
    """Names, in the report of each run, the plugins that it goes without."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    @hookspecs.hookimpl
    def fixkit_validate(self, run: Run) -> None:
        for entry in self._entries:
            seen = f"The plugin {entry.name} of {entry.distribution} did not load ({entry.reason})."
            done = "The run goes on without it. Repair or uninstall its package."
            run.report.add(Finding("plugins", "warning", seen, done))


def find_plugins() -> tuple[pluggy.PluginManager, list[Entry]]:
    """Return a new manager with the plugins that load, and every entry point that was tried."""
    manager = pluggy.PluginManager("fixkit")
    manager.add_hookspecs(hookspecs)
    entries: dict[str, Entry] = {}
    for distribution in importlib.metadata.distributions():
        for point in distribution.entry_points:
            # The first on the path that loads keeps a name, as in pluggy's own loader.
            if point.group == "fixkit" and not manager.has_plugin(point.name):
                entry = Entry(point.name, distribution.name, _register(manager, point))
                entries[f"{entry.distribution} {entry.name}"] = entry
    return manager, list(entries.values())


def load_plugins() -> pluggy.PluginManager:
    """Return a new manager that holds every plugin of the entry-point group ``fixkit``.

    One of our own that does not load is an error. Anyone else's is a warning in the report.
    """
    manager, entries = find_plugins()
    failed = [entry for entry in entries if entry.error is not None]
    for entry in failed:
        if entry.is_ours:
            raise FixkitError(
                f"A fixkit plugin could not be loaded: {entry.name} ({entry.reason}). "
                "Repair or uninstall its package."
            ) from entry.error
    if len(failed) == len(entries):
        raise FixkitError(NOT_INSTALLED)
    if failed:
        manager.register(_Failures(failed))
    return manager


def _register(
    manager: pluggy.PluginManager, point: importlib.metadata.EntryPoint
) -> BaseException | None:
    try:
        manager.register(point.load(), name=point.name)
        manager.check_pending()
    except (Exception, SystemExit) as error:  # An import can raise anything, or call sys.exit.
        if manager.has_plugin(point.name):  # Some of its hooks may be in place already.
            manager.unregister(name=point.name)
        return error
    return None
