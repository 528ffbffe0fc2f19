"""The entry module. It loads in every process, so it imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import fixkit

if TYPE_CHECKING:
    from fixkit import Session


@fixkit.hookimpl
def fixkit_adapt(target: object, session: Session) -> bool | None:
    """Attach to a transformers ``Trainer``."""
    module = sys.modules.get("transformers.trainer")
    if module is None or not isinstance(target, module.Trainer):
        return None
    from fixkit_hf.trainer import attach

    attach(target, session, fix_now=True)
    return True


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Attach to every ``Trainer``, and to every ``Accelerator`` of a hand-written loop."""
    return {"transformers.trainer": _patch_trainer, "accelerate.accelerator": _patch_accelerator}


def _patch_trainer(module: ModuleType) -> None:
    from fixkit_hf.trainer import patch_class

    patch_class(module.Trainer)


def _patch_accelerator(module: ModuleType) -> None:
    from fixkit_hf.accelerator import patch_class

    patch_class(module.Accelerator)
