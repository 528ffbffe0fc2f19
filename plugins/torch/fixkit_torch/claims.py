"""Which models belong to a trainer, or to another adapter, and so are in no plain loop."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from fixkit import Run, Session

_TRAINERS = (
    "composer.trainer.",
    "deepspeed.",
    "lightning.pytorch.",
    "ludwig.",
    "pytorch_lightning.",
    "transformers.trainer.",
)

handed_over: weakref.WeakSet[Session] = weakref.WeakSet()
"""The sessions that began with a plain loop, and whose model then went to a trainer."""

_loops: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_applied: weakref.WeakSet[Any] = weakref.WeakSet()
_claimed: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def loops() -> list[Any]:
    """Return the plain loops of this process. The one that was last added or used comes last."""
    return list(_loops.values())


def add_loop(loop: Any) -> None:
    """Record a loop, by weak reference."""
    remove_loop(loop)
    _loops[id(loop)] = loop


def remove_loop(loop: Any) -> None:
    """Forget a loop."""
    _loops.pop(id(loop), None)


def note_applied(target: Any) -> None:
    """Record a module that the script has passed to ``fixkit.apply``."""
    if callable(getattr(target, "modules", None)):
        _applied.update(m for m in target.modules() if next(m.parameters(), None) is not None)


def note_run(run: Run) -> None:
    """Give the run's model to the adapter that describes it, unless that is this one."""
    is_bare = run.training is None and run.model in _applied
    if is_bare or any(loop.is_fixing for loop in loops()):
        return
    _claimed.update(module for module in run.model.modules() if module._parameters)
    for loop in [loop for loop in loops() if is_claimed(loop.model)]:
        loop.hand_over()


def is_claimed(model: nn.Module) -> bool:
    """Whether another adapter has this model, or any part of it that has parameters."""
    return any(module._parameters and module in _claimed for module in model.modules())


def is_in_a_trainer() -> bool:
    """Whether a trainer is making this call. Its plugin may have chosen to leave the run alone."""
    return any(f"{name}.".startswith(_TRAINERS) for name in callers())


def callers() -> Iterator[str]:
    """Yield the name of the module of each frame on the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
