"""Describes a ``Trainer``, a ``Fabric`` and their strategies in the terms of ``fixkit.Run``."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from fixkit.adapting import on_meta, tokenizer_of
from fixkit_lightning import private_api

_AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_SHARDING = {
    "DeepSpeedStrategy": "deepspeed",
    "FSDPStrategy": "fsdp",
    "ModelParallelStrategy": "fsdp",
    "XLAFSDPStrategy": "fsdp",
}
_MAX_LOADERS = 16  # A longer list is more likely to be of batches than of loaders.


def of_strategy(strategy: Any, precision: Any) -> dict[str, Any]:
    """Return the fields of a ``Run`` that a strategy and its precision plugin determine."""
    scaler = getattr(precision, "scaler", None)
    return {
        "scaler": scaler is not None and scaler.is_enabled(),
        "device": strategy.root_device,
        "autocast": _AUTOCAST.get(precision.precision),
        "sharding": sharding_of(strategy),
        "rank": strategy.global_rank,
    }


def sharding_of(strategy: Any) -> str:
    """Return how the strategy distributes a model. Its class may be of any of four packages."""
    names = [kind.__name__ for kind in type(strategy).__mro__]
    unsharded = "ddp" if "DDPStrategy" in names or strategy.world_size > 1 else "none"
    return next((_SHARDING[name] for name in names if name in _SHARDING), unsharded)


def materializes_before_cast(strategy: Any) -> bool:
    """Whether the model is sharded and materialized before the precision plugin gets it."""
    return any(kind.__name__ == "ModelParallelStrategy" for kind in type(strategy).__mro__)


def is_materialized(model: nn.Module) -> bool:
    """Whether the model is built, and not on the meta device."""
    return next(model.parameters(), None) is not None and not on_meta(model)


def has_language_model(module: nn.Module) -> bool:
    """Whether a model with a vocabulary is among the module's parts."""
    return any(hasattr(part, "get_input_embeddings") for part in module.modules())


def overrides(module: nn.Module, hook: str) -> bool:
    """Whether the user's class has its own version of one of Lightning's hooks."""
    return sum(hook in vars(kind) for kind in type(module).__mro__) > 1


def find_tokenizer(trainer: Any) -> Any:
    """Return the tokenizer of the module, the data module, or the loaders passed to the trainer."""
    return tokenizer_of(trainer.lightning_module, trainer.datamodule, *find_loaders(trainer))


def find_loaders(trainer: Any) -> list[object]:
    """Return the loaders that were passed to the trainer."""
    return list(_loaders(private_api.given_loaders(trainer)))


def _loaders(given: object) -> Iterator[object]:
    if isinstance(given, DataLoader):
        yield given
    elif isinstance(given, Mapping | list | tuple):
        parts: Iterable[object] = given.values() if isinstance(given, Mapping) else given
        for part in itertools.islice(parts, _MAX_LOADERS):
            yield from _loaders(part)
    elif type(given).__name__ == "CombinedLoader":
        yield from _loaders(getattr(given, "flattened", None))
