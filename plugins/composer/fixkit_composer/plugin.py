"""The entry module. It loads in every process, so it imports no framework."""

from collections.abc import Callable, Mapping
from types import ModuleType

import fixkit


@fixkit.hookimpl
def fixkit_list_frameworks() -> Mapping[str, str]:
    """Name the versions that the adapter supports."""
    return {"composer": ">=0.32.1,<0.33", "llm-foundry": "==0.22.*"}


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Attach to every ``Trainer``, and act before the constructors that fail ahead of any event."""
    return {"composer": _patch}


def _patch(module: ModuleType) -> None:
    from fixkit_composer.constructors import patch_classes

    patch_classes()
