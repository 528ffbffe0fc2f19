"""Every private name of Lightning that the plugin touches.

Lightning tells a callback less than the fixes need, so some are arguments of the calls in progress.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from fixkit_lightning.packages import FABRICS, is_a

if TYPE_CHECKING:
    from fixkit import Finding

LAUNCHER, DATA_SOURCE = "launchers.multiprocessing", "_data_source"
START_ITERATION = "_get_iterator"  # torch's: a DataLoader calls it before it reads collate_fn.
# These are public. But a wrapper around a method that is gone would never run, and say nothing.
STRATEGY_METHODS: dict[str, tuple[str, ...]] = {
    "load_checkpoint": ("init",),
    "load_model_state_dict": ("precision",),
    "setup": ("init", "tokenizer", "precision", "loss"),
    "process_dataloader": ("collate",),
    **dict.fromkeys(
        ("on_train_start", "on_train_batch_start", "training_step", "backward", "optimizer_step"),
        ("loss", "health"),
    ),
}
_FSDP_METHODS = {"tensor_init_context": ("init", "tokenizer", "precision")}


def warning(fix: str, topic: str, seen: str, done: str) -> Finding:
    """Return a warning on what a fix loses because this Lightning lacks a name."""
    from fixkit import Finding

    return Finding(fix, "warning", seen, f"{done} Lightning 2.6 is tested.", fix, topic)


def missing(trainer: Any, sharding: str) -> list[Finding]:
    """Return a warning for each fix that would miss an event of this trainer's run."""
    methods = STRATEGY_METHODS | (_FSDP_METHODS if sharding == "fsdp" else {})
    found = [
        warning(
            fix, name, f"This Lightning has no Strategy.{name}.", "What this fix does there is off."
        )
        for name, fixes in methods.items()
        for fix in fixes
        if not hasattr(type(trainer.strategy), name)
    ]
    if trainer.state.fn == "fit" and _hides_parent(trainer.strategy.launcher):
        seen = "This launcher gives no way back to the parent process."
        done = "Its model is not fixed before it takes the trained weights."
        found += [
            warning(fix, "launcher", seen, done) for fix in ("init", "tokenizer", "precision")
        ]
    return found


def is_last_microbatch(trainer: Any) -> bool | None:
    """Whether the optimizer steps after the present microbatch. None if Lightning cannot say."""
    accumulates = getattr(trainer.fit_loop, "_should_accumulate", None)
    return None if accumulates is None else not accumulates()


def given_loaders(trainer: Any) -> list[Any]:
    """Return what was passed to ``fit`` and its like, before Lightning has looked at it."""
    loops = (trainer.fit_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)
    return [getattr(getattr(loop, DATA_SOURCE, None), "instance", None) for loop in loops]


def can_read_given_loaders(trainer: Any) -> bool:
    """Whether the attribute that ``given_loaders`` reads exists."""
    return hasattr(getattr(trainer.fit_loop, DATA_SOURCE, None), "instance")


def can_prepare_batches(trainer: Any) -> bool:
    """Whether the names that ``running_loaders`` and ``prepare_batch`` use exist."""
    loop = getattr(trainer, "_active_loop", None)
    module = trainer.lightning_module
    return hasattr(loop, "_combined_loader") and hasattr(module, "_on_before_batch_transfer")


def running_loaders(trainer: Any) -> list[Any]:
    """Return the loaders of the loop that is running, by their ``dataloader_idx``."""
    return list(trainer._active_loop._combined_loader.flattened)


def prepare_batch(trainer: Any, batch: Any, index: int) -> Any:
    """Do to a batch what a loop does before its step: cast it, and call the transfer hooks."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=index)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=index)


def launching_trainer() -> Any:
    """In the parent process, return the trainer that is starting or awaiting its workers."""
    return _call_in_progress(LAUNCHER, "launch").get("trainer")


def fabric_under_construction() -> tuple[Any, list[Any]]:
    """Return the ``Fabric`` that is calling its entry points, and the callbacks it was given."""
    arguments = _call_in_progress("fabric.fabric", "__init__")
    fabric, given = arguments.get("self"), arguments.get("callbacks")
    if not is_a(fabric, "Fabric", FABRICS):
        return None, []
    return fabric, given if isinstance(given, list) else [given]


def _hides_parent(launcher: Any) -> bool:
    if launcher is None or "Subprocess" in type(launcher).__name__:  # Each process is a worker.
        return False
    launches = [vars(kind)["launch"] for kind in type(launcher).__mro__ if "launch" in vars(kind)]
    return not hasattr(launcher, "get_extra_results") or not any(
        launch.__module__.endswith(LAUNCHER) and "trainer" in inspect.signature(launch).parameters
        for launch in launches
    )


def _call_in_progress(module: str, function: str) -> Mapping[str, Any]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            name = frame.f_globals.get("__name__", "")
            if name.startswith(("lightning", "pytorch_lightning")) and name.endswith(module):
                return dict(frame.f_locals)
        frame = frame.f_back
    return {}
