"""Lightning's own entry points, which every ``Trainer`` and ``Fabric`` calls as it is built."""

from __future__ import annotations

import sys
from types import ModuleType

import fixkit
from fixkit_lightning import private_api

_launched = False


def enable_without_config(_: ModuleType) -> None:
    """Under ``fixkit run`` the defaults apply where there is no config file."""
    global _launched
    _launched = True


def for_lightning() -> list[object]:
    """Return the callback if fixkit is wanted."""
    if not _launched and fixkit.find_config_file() is None:
        return []
    from fixkit_lightning.callback import callback_for
    from fixkit_lightning.choice import Request

    return [callback_for(Request(None))]


def for_fabric() -> list[object]:
    """Do the same, and attach to the ``Fabric``, which calls its callbacks too late to help."""
    callbacks = for_lightning()
    if "fixkit_lightning.callback" in sys.modules:  # Or else there can be no FixKit.
        from fixkit_lightning.choice import requests_among
        from fixkit_lightning.fabric import attach

        fabric, given = private_api.fabric_under_construction()
        if fabric is not None and (requests := requests_among([*given, *callbacks])):
            attach(fabric, requests)
    return callbacks


for_pytorch_lightning = for_lightning
for_lightning_fabric = for_fabric
