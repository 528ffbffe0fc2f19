"""Every private name of Composer that the plugin touches.

An algorithm is given the state, never the trainer. The trainer is on the call stack, though.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from composer import DataSpec, State, Trainer
from torch.distributed.fsdp import FullyShardedDataParallel

from fixkit.adapting import TransientHook

TESTED = "Composer 0.32.1"
LOOP, MICROBATCH, EVAL_LOOP = "_train_loop", "_train_microbatch", "_eval_loop"
_MICROBATCH_ARGUMENTS = ["use_grad_scaling", "current_batch_size", "is_final_microbatch"]
TRAIN_SPEC, OOM_HOOKS = "_train_data_spec", "automicrobatch_fsdp_hook_handles"
SPEC_DEFAULTS = (
    "_default_get_num_samples_in_batch",
    "_default_get_num_tokens_in_batch",
    "_get_num_tokens_in_batch",
)


def trainer_locals(state: State, method: str) -> dict[str, Any]:
    """Return the local variables of a method of the trainer, or none if it is not running."""
    code = inspect.unwrap(getattr(Trainer, method)).__code__
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is code and getattr(frame.f_locals["self"], "state", None) is state:
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def can_hook_steps(trainer: Any) -> bool:
    """Whether the trainer has the methods that ``StepHooks`` wraps. Call it after ``INIT``."""
    names = (LOOP, MICROBATCH, TRAIN_SPEC, "accumulate_train_batch_on_tokens")
    if not all(hasattr(trainer, name) for name in names):
        return False
    parameters = inspect.signature(getattr(Trainer, MICROBATCH)).parameters
    return list(parameters)[1:] == _MICROBATCH_ARGUMENTS


def oom_hooks_are_unreachable(state: State) -> bool:
    """Whether Composer will register its out-of-memory hooks, but has moved their handles."""
    return bool(state.auto_microbatching and state.fsdp_enabled) and not hasattr(state, OOM_HOOKS)


def remove_oom_hook_from_head(state: State) -> None:
    """Remove the backward hook with which ranks tell each other that they ran out of memory.

    Composer puts one on every module while it looks for a microbatch size, and a head that has one
    cannot defer its logits. It is safe to remove: the next module's runs before any collective.
    """
    if not (handles := getattr(state, OOM_HOOKS, ())):
        return
    modules = list(state.model.modules())
    units = [module.module for module in modules if isinstance(module, FullyShardedDataParallel)]
    for head in modules:
        hooks = head._forward_pre_hooks.values()
        is_chunked = any(isinstance(hook, TransientHook) and hook.fix == "loss" for hook in hooks)
        if is_chunked and head not in units:
            for handle in handles:
                if handle.id in head._backward_hooks:
                    handle.remove()


def train_spec(trainer: Any) -> DataSpec | None:
    """Return the spec that splits and counts the training batches."""
    return getattr(trainer, TRAIN_SPEC, None)


def predict_spec(state: State) -> DataSpec | None:
    """Return the spec that the running ``predict`` has made."""
    return trainer_locals(state, "predict").get("data_spec")


def has_default_functions(spec: DataSpec) -> bool:
    """Whether the spec has the attributes that tell its default functions from the user's."""
    return all(hasattr(spec, name) for name in SPEC_DEFAULTS)


def default_split() -> Any:
    """Return the ``split_batch`` of a spec that was given none. Its name is not exported."""
    return DataSpec([]).split_batch


def counts_samples_by_default(spec: DataSpec) -> bool:
    """Whether the user gave no ``get_num_samples_in_batch``."""
    return bool(spec.get_num_samples_in_batch == spec._default_get_num_samples_in_batch)


def extend_token_count(spec: DataSpec, count: Callable[[Any, Any], Any]) -> None:
    """Unless the user gave a ``get_num_tokens_in_batch``, call ``count(default, batch)``."""
    default = spec._default_get_num_tokens_in_batch
    if spec._get_num_tokens_in_batch == default:
        spec._get_num_tokens_in_batch = lambda batch: count(default, batch)
