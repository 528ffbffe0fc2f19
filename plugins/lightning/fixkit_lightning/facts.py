"""Describes a strategy, of a ``Trainer`` or a ``Fabric``, in the terms of ``fixkit.Run``."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fixkit.adapting import on_meta

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_SHARDING = {
    "DeepSpeedStrategy": "deepspeed",
    "FSDPStrategy": "fsdp",
    "ModelParallelStrategy": "fsdp",
    "XLAFSDPStrategy": "fsdp",
}


def of_strategy(strategy: Any, precision: Any) -> dict[str, Any]:
    """Return the fields of a ``Run`` that a strategy and its precision plugin settle."""
    scaler = getattr(precision, "scaler", None)
    return {
        "scaler": scaler is not None and scaler.is_enabled(),
        "autocast": _AUTOCAST.get(precision.precision),
        "sharding": sharding_of(strategy),
        "rank": strategy.global_rank,
    }


def sharding_of(strategy: Any) -> str:
    """Return how the strategy spreads a model. Its class may be of any of four packages."""
    names = [kind.__name__ for kind in type(strategy).__mro__]
    spread = "ddp" if "DDPStrategy" in names or strategy.world_size > 1 else "none"
    return next((_SHARDING[name] for name in names if name in _SHARDING), spread)


def materializes_before_cast(strategy: Any) -> bool:
    """Whether the model is sharded and has memory by the time that the precision plugin gets it."""
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)


def has_values(model: nn.Module) -> bool:
    """Whether the model is built, and has memory."""
    return next(model.parameters(), None) is not None and not on_meta(model)


def has_language_model(module: nn.Module) -> bool:
    """Whether a model with a vocabulary is among the module's parts."""
    return any(hasattr(part, "get_input_embeddings") for part in module.modules())


def overrides(module: nn.Module, hook: str) -> bool:
    """Whether the user's class has its own version of one of Lightning's hooks."""
    return sum(hook in vars(kind) for kind in type(module).__mro__) > 1
