"""Tells the fixes which weights a ``Trainer`` saves and resumes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from fixkit import Run, Session
from fixkit_lightning import describe


def plan(session: Session, trainer: Any) -> None:
    """As training starts, have the state dict checked, if a callback is going to save it."""
    if trainer.checkpoint_callbacks and not describe.overrides(
        trainer.lightning_module,
        "on_save_checkpoint",  # That may add what the state dict lacks.
    ):
        run = _describe(session, trainer.strategy)
        session.plugins.hook.fixkit_plan_save(run=run, writer="state_dict")


def on_save(session: Session, strategy: Any) -> Callable[[Mapping[str, Any]], None]:
    """Return what to call with each checkpoint that is saved. It keeps the strategy weakly."""
    return functools.partial(_saved, session, weakref.ref(strategy))


def restored(session: Session, strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Have the weights compared with the checkpoint that has just been loaded."""
    if checkpoint.get("state_dict"):  # A sharded one is read into the model, and has none.
        run = _describe(session, strategy)
        session.plugins.hook.fixkit_check_restored(run=run, checkpoint=_tensors(checkpoint))


def _saved(session: Session, reference: Any, checkpoint: Mapping[str, Any]) -> None:
    if "state_dict" in checkpoint:  # Otherwise the module has saved its weights elsewhere.
        run = _describe(session, reference())
        session.plugins.hook.fixkit_check_saved(run=run, checkpoint=_tensors(checkpoint))


def _tensors(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict, with what ``on_save_checkpoint`` may have put beside it."""
    found = dict(checkpoint)
    for name, part in checkpoint.items():
        if isinstance(part, Mapping) and name != "state_dict":
            found |= {f"{name}:{index}": value for index, value in enumerate(part.values())}
    return {**found, **checkpoint["state_dict"]}


def _describe(session: Session, strategy: Any) -> Run:
    known = describe.of_strategy(strategy, strategy.precision_plugin)
    return session.describe(strategy.lightning_module, optimizers=strategy.optimizers, **known)
