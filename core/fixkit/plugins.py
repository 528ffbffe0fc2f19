"""Finds the plugins that are installed, built-in ones included, and their config sections."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pluggy

from fixkit import hookspecs
from fixkit.errors import FixkitError
from fixkit.report.finding import Finding

if TYPE_CHECKING:
    from fixkit.config.section import Section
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
    for distribution, point in _entry_points(tuple(sys.path)):
        # The first on the path that loads keeps a name, as in pluggy's own loader.
        if not manager.has_plugin(point.name):
            entry = Entry(point.name, distribution, _register(manager, point))
            entries[f"{entry.distribution} {entry.name}"] = entry
    return manager, list(entries.values())


def load_plugins(extra: Iterable[object] = ()) -> pluggy.PluginManager:
    """Return a new manager with every plugin of the entry-point group ``fixkit``, and ``extra``.

    One of our own that does not load is an error. Anyone else's is a warning in the report.
    """
    manager, entries = find_plugins()
    failed = [entry for entry in entries if entry.error is not None]
    for entry in failed:
        if entry.is_ours:
            raise FixkitError(
                f"A fixkit plugin could not be loaded: {entry.name} ({entry.reason}). "
                "Repair or reinstall its package."
            ) from entry.error
    if len(failed) == len(entries):
        raise FixkitError(NOT_INSTALLED)
    if failed:
        manager.register(_Failures(failed))
    for plugin in extra:
        try:
            if not manager.is_registered(plugin):
                manager.register(plugin)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise FixkitError(f"{error}. See the hook reference.") from error
    return manager


def config_sections(manager: pluggy.PluginManager) -> dict[str, tuple[object, type[Section]]]:
    """Return each section that ``fixkit_add_config`` offers, with the plugin that owns it.

    Where two plugins offer one name, the plugin of that name has it.
    """
    from fixkit.config.section import canonical

    sections: dict[str, tuple[object, type[Section]]] = {}
    for impl in manager.hook.fixkit_add_config.get_hookimpls():
        try:
            offered: Any = None if impl.wrapper or impl.hookwrapper else impl.function()
        except Exception as error:  # One plugin's fault must not refuse every config.
            message = f"fixkit: the plugin {impl.plugin_name} gave no config section ({error!r})."
            warnings.warn(f"{message} Repair or uninstall its package.", stacklevel=1)
            continue
        for name, kind in offered.items() if offered else ():
            if canonical(name) not in sections or name == impl.plugin_name:
                sections[canonical(name)] = impl.plugin, kind
    return sections


@functools.lru_cache(maxsize=1)
def _entry_points(path: tuple[str, ...]) -> list[tuple[str, importlib.metadata.EntryPoint]]:
    """Scan the installed packages once. Another ``sys.path`` can have others on it."""
    return [
        (distribution.name, point)
        for distribution in importlib.metadata.distributions()
        for point in distribution.entry_points
        if point.group == "fixkit"
    ]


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
