"""Every private name of Lightning that the plugin touches.

Lightning tells a callback less than the fixes need, so some are arguments of the calls in progress.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from fixkit_lightning.packages import FABRICS, is_a

if TYPE_CHECKING:
    from fixkit import Finding


def moved(fix: str, seen: str, done: str = "") -> Finding:
    """Word what is lost with a seam that is missing."""
    from fixkit import Finding

    return Finding(fix, "warning", seen, f"{done} Lightning 2.6 is tested.".strip(), fix)


def closes_window(trainer: Any) -> bool | None:
    """Whether the optimizer steps after the present microbatch. None if the seam has moved."""
    accumulates = getattr(trainer.fit_loop, "_should_accumulate", None)
    return None if accumulates is None else not accumulates()


def given_loaders(trainer: Any) -> list[Any]:
    """Return what was passed to ``fit`` and its like, before Lightning has looked at it."""
    loops = (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return [getattr(getattr(loop, "_data_source", None), "instance", None) for loop in loops]


def launching_trainer() -> Any:
    """In the parent process, return the trainer that is starting or awaiting its workers."""
    return _call_in_progress("launchers.multiprocessing", "launch").get("trainer")


def fabric_under_construction() -> tuple[Any, list[Any]]:
    """Return the ``Fabric`` that is calling its entry points, and the callbacks it was given."""
    arguments = _call_in_progress("fabric.fabric", "__init__")
    fabric, given = arguments.get("self"), arguments.get("callbacks")
    if not is_a(fabric, "Fabric", FABRICS):
        return None, []
    return fabric, given if isinstance(given, list) else [given]


def _call_in_progress(module: str, function: str) -> Mapping[str, Any]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            home = frame.f_globals.get("__name__", "")
            if home.startswith(("lightning", "pytorch_lightning")) and home.endswith(module):
                return dict(frame.f_locals)
        frame = frame.f_back
    return {}
