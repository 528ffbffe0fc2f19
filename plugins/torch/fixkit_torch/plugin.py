"""The entry module. It loads in every process, so it imports no framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import fixkit
from fixkit_torch import claims

if TYPE_CHECKING:
    from fixkit import Run


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Follow every language model that gets an optimizer and no trainer."""
    return {"torch": _patch_torch}


@fixkit.hookimpl(trylast=True)
def fixkit_adapt(target: object) -> None:
    """Note what no adapter has taken. The core fixes such a module, and its loop is a plain one."""
    claims.note_applied(target)


@fixkit.hookimpl(tryfirst=True)
def fixkit_validate(run: Run) -> None:
    """Stand down as soon as another adapter calls the fixes for a model."""
    claims.note_run(run)


def _patch_torch(torch: ModuleType) -> None:
    from fixkit_torch.patches import Patches

    Patches().install()
