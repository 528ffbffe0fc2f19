"""The entry module. It loads in every process, so it imports no framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import fixkit
from fixkit_lightning import factory
from fixkit_lightning.packages import FABRICS, TRAINERS, is_a

if TYPE_CHECKING:
    from fixkit import Session


@fixkit.hookimpl
def fixkit_adapt(target: object, session: Session) -> bool | None:
    """Attach to a ``Trainer``, a ``Fabric`` or a ``LightningModule``."""
    from torch import nn

    from fixkit.adapting import unwrap_model
    from fixkit_lightning import choice

    if is_a(target, "Trainer"):
        from fixkit_lightning.callback import attach_to_trainer

        attach_to_trainer(target, choice.Request(session))
        return True
    if is_a(target, "Fabric", FABRICS):
        from fixkit_lightning.fabric import attach

        attach(target, [choice.Request(session)])
        return True
    if not isinstance(target, nn.Module):
        return None
    if is_a(module := unwrap_model(target), "LightningModule"):
        from fixkit_lightning.callback import attach_to_module

        # One that need not wait is a model like any other, which the core fixes at once.
        return attach_to_module(module, session) or None
    return None


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Make Lightning's entry points answer with or without a config file. No class is patched."""
    return dict.fromkeys((*TRAINERS, *FABRICS), factory.enable_without_config)


@fixkit.hookimpl
def fixkit_list_frameworks() -> Mapping[str, str]:
    """Name the versions that the adapter supports."""
    return {"lightning": "==2.6.*", "pytorch-lightning": "==2.6.*"}
