"""Finds the fixes and adapters that are installed."""

import pluggy

from fixkit import hookspecs
from fixkit.errors import FixkitError


def load_plugins() -> pluggy.PluginManager:
    """Return a new manager that holds every plugin of the entry-point group ``fixkit``."""
    manager = pluggy.PluginManager("fixkit")
    manager.add_hookspecs(hookspecs)
    try:
        found = manager.load_setuptools_entrypoints("fixkit")
        manager.check_pending()
    except (ImportError, pluggy.PluginValidationError) as error:
        raise FixkitError(
            f"A fixkit plugin could not be loaded: {error}. Repair or uninstall its package."
        ) from error
    if not found:
        raise FixkitError(
            "No fixes were found: fixkit is importable but not installed, so its entry points are "
            "missing. Run `pip install .` in the clone."
        )
    return manager
