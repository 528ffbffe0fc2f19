"""Lets each plugin patch its framework if, and when, the program imports it."""

import functools
import sys
from collections.abc import Iterable
from types import ModuleType

import wrapt

from fixkit.plugins import load_plugins

_watched: set[str] = set()


def watched_modules() -> list[str]:
    """Return the names of the modules that the installed plugins patch."""
    offers = load_plugins().hook.fixkit_watch_imports()
    return list(dict.fromkeys(name for patches in offers for name in patches))


def watch_imports(names: Iterable[str] | None = None) -> None:
    """Patch these modules, by default all that plugins name: now if imported, and only once."""
    for name in watched_modules() if names is None else names:
        if name not in _watched:
            _watched.add(name)
            wrapt.register_post_import_hook(functools.partial(_patch, name), name)


def _patch(name: str, module: ModuleType) -> None:
    offers = load_plugins().hook.fixkit_watch_imports()
    # This Python may have plugins that the launcher's lacks.
    watch_imports(other for patches in offers for other in patches if other not in sys.modules)
    for patches in offers:
        if name in patches:
            patches[name](module)
