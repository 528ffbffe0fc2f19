"""Runs at the start of each Python process under ``fixkit run``."""

import wrapt

from fixkit.plugins import load_plugins


def watch_imports() -> None:
    """Let each plugin patch its framework if, and when, the program imports it."""
    for patches in load_plugins().hook.fixkit_watch_imports():
        for module, patch in patches.items():
            wrapt.register_post_import_hook(patch, module)
