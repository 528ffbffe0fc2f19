"""The entry module. It loads in every process, so it imports no framework."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import fixkit
from fixkit_ludwig import releases

if TYPE_CHECKING:
    from fixkit import Config, Session


@fixkit.hookimpl
def fixkit_adapt(target: object, session: Session) -> bool | None:
    """Attach to a ``LudwigModel``."""
    if isinstance(target, getattr(sys.modules.get("ludwig.models.llm"), "LLM", ())):
        raise fixkit.FixkitError(
            "This is the module inside a LudwigModel, and most of Ludwig's faults lie outside it. "
            "Pass the LudwigModel itself to fixkit.apply."
        )
    module = sys.modules.get("ludwig.api")
    if module is None or not isinstance(target, module.LudwigModel):
        return None
    from fixkit_ludwig.attach import attach

    attach(target, session, fix_now=True)
    return True


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Attach to every ``LudwigModel``, built or loaded."""
    return {"ludwig.api": _patch_api}


@fixkit.hookimpl
def fixkit_list_frameworks() -> Mapping[str, str]:
    """Name the versions that the adapter supports."""
    return {"ludwig": releases.SUPPORTED}


def load(
    path: str | os.PathLike[str],
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Any:
    """Load a saved ``LudwigModel``, with the fixes on.

    Args:
        path: The folder that Ludwig saved it in, such as ``results/api_experiment_run/model``.
        config: fixkit's config, as for ``fixkit.apply``.
        options: Passed on to ``LudwigModel.load``.

    Returns:
        The model. ``fixkit.apply`` on it returns its report.
    """
    model_class = releases.import_api().LudwigModel
    from fixkit_ludwig.attach import load_attached

    return load_attached(model_class, os.fspath(path), fixkit.Session(config), options)


def _patch_api(module: ModuleType) -> None:
    from fixkit_ludwig.attach import patch_class

    patch_class(module.LudwigModel)
