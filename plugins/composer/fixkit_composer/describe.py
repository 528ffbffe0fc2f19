"""Describes Composer's ``State`` in the terms of ``fixkit.Run``."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from composer import State
from composer.core import Precision
from composer.models import HuggingFaceModel
from composer.optim import DecoupledSGDW
from composer.utils import dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from fixkit import Session, adapting
from fixkit.adapting import is_trainable, unwrap_model

_AUTOCAST = {Precision.AMP_FP16: torch.float16, Precision.AMP_BF16: torch.bfloat16}
# Other algorithms may change the batch or the loss.
_KEEP_THE_LOSS = ("FixKit", "EMA", "SWA", "GradientClipping", "LowPrecisionLayerNorm")


def run_fields(state: State) -> dict[str, Any]:
    """Return the fields of a ``Run`` that can be read from the state."""
    without_fsdp = "ddp" if dist.get_world_size() > 1 else "none"
    return {
        "scaler": state.precision == Precision.AMP_FP16,
        "unscales": True,
        "autocast": _AUTOCAST.get(state.precision),
        "optimizers": list(state.optimizers),
        "sharding": without_fsdp if state.fsdp_config is None else "fsdp",
        "wrapped": state.fsdp_enabled,
        "rank": dist.get_global_rank(),
        "own_loss": _trains_own_loss(state),
        "companions": [
            (name, value)
            for holder in (*state.algorithms, *state.callbacks)
            if not type(holder).__module__.startswith("composer.")  # SWA holds an average.
            for name, value in vars(holder).items()
            if isinstance(value, nn.Module)
        ],
    }


def _trains_own_loss(state: State) -> bool:
    """Whether batches go unchanged to a transformers model, and its loss is the one trained."""
    model = unwrap_model(state.model)
    if not isinstance(model, HuggingFaceModel):
        return False
    for name in ("forward", "loss", "eval_forward"):
        method = inspect.unwrap(getattr(model, name))
        method = getattr(method, "func", method)  # Under a wrapper of ours it is a partial.
        if getattr(method, "__func__", method) is not getattr(HuggingFaceModel, name):
            return False
    return all(type(algorithm).__name__ in _KEEP_THE_LOSS for algorithm in state.algorithms)


def will_train(state: State, arguments: Mapping[str, Any]) -> bool:
    """Guess from the trainer's arguments. One that only evaluates has a default optimizer."""
    if any(arguments.get(name) is not None for name in ("train_dataloader", "max_duration")):
        return True
    return any(type(o) is not DecoupledSGDW or o.defaults["lr"] != 0.1 for o in state.optimizers)


def uses_fsdp(parallelism: Any) -> bool:
    """Whether the trainer's ``parallelism_config`` argument turns FSDP on."""
    if isinstance(parallelism, Mapping):
        return parallelism.get("fsdp") is not None
    return any(getattr(parallelism, name, None) is not None for name in ("fsdp", "fsdp2"))


def session_of(model: nn.Module) -> Session | None:
    """Return the session that the model, or a ``HuggingFaceModel`` in it, has already."""
    return next(filter(None, map(Session.of, _trained_models(model))), None)


def tokenizer_of(model: nn.Module, loader: Any) -> Any:
    """Return the tokenizer of the model, or else of the loader."""
    if isinstance(loader, Mapping):  # The arguments of a DataSpec.
        loader = loader.get("dataloader")
    return adapting.tokenizer_of(*_trained_models(model), getattr(loader, "dataloader", loader))


def batch_consumer(model: nn.Module) -> nn.Module:
    """Return the module whose ``forward`` says which keys of a batch are read."""
    if not isinstance(model, HuggingFaceModel):
        return model
    inner: nn.Module = model.model
    return inner.module if isinstance(inner, FullyShardedDataParallel) else inner


def _trained_models(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the model, and each ``HuggingFaceModel`` in it that is not a frozen teacher."""
    yield unwrap_model(model)
    for module in model.modules():
        if isinstance(module, HuggingFaceModel) and is_trainable(module):
            yield module
