"""The entry module. It loads in every process, so it imports no framework."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import fixkit

if TYPE_CHECKING:
    import torch
    from torch import nn

    from fixkit import Finding, Run, Session


@fixkit.hookimpl
def fixkit_adapt(target: object, session: Session) -> bool | None:
    """Attach to a transformers ``Trainer``."""
    module = sys.modules.get("transformers.trainer")
    if module is None or not isinstance(target, module.Trainer):
        return None
    from fixkit_hf.trainer import attach

    attach(target, session, fix_now=True)
    return True


@fixkit.hookimpl
def fixkit_explain_error(run: Run, error: BaseException) -> Finding | None:
    """Find the cause of an error in the ``Trainer`` that it left."""
    if "transformers.trainer" not in sys.modules or not run.config.health.enabled:
        return None
    from fixkit_hf import causes

    return causes.find(error)


@fixkit.hookimpl
def fixkit_watch_imports() -> Mapping[str, Callable[[ModuleType], None]]:
    """Attach to every ``Trainer``, and to every ``Accelerator`` of a hand-written loop."""
    return {
        "transformers.trainer": _patch_trainer,
        "accelerate.accelerator": _patch_accelerator,
        "peft": _patch_peft,
    }


@fixkit.hookimpl
def fixkit_list_frameworks() -> Mapping[str, str]:
    """Name the versions that the adapter supports. The lower ends are those of the extra."""
    return {"transformers": ">=4.31,<6", "accelerate": ">=0.21,<2"}


@fixkit.hookimpl(trylast=True)
def fixkit_build_model(
    source: str, dtype: torch.dtype | None, lora_rank: int | None, checkpointing: bool
) -> nn.Module | None:
    """Build a transformers model. Other plugins go first, since this one claims any name."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from fixkit_hf.models import build_model

    return build_model(source, dtype, lora_rank, checkpointing)


@fixkit.hookimpl(trylast=True)
def fixkit_load_tokenizer(source: str) -> Any:
    """Load a transformers tokenizer."""
    if importlib.util.find_spec("transformers") is None:
        return None
    from fixkit_hf.models import load_tokenizer

    return load_tokenizer(source)


@fixkit.hookimpl
def fixkit_watch_steps(run: fixkit.Run) -> None:
    """Follow the saves and merges of a PEFT model, under any trainer."""
    if "peft" in sys.modules:
        from fixkit_hf.peft_events import follow

        follow(run)


@fixkit.hookimpl
def fixkit_convert_weights(model: nn.Module, keys: Collection[str]) -> Sequence[Any] | None:
    """Convert a checkpoint as ``from_pretrained`` would, under any trainer or none."""
    module = sys.modules.get("transformers.modeling_utils")
    if module is None or not isinstance(model, module.PreTrainedModel):
        return None
    from fixkit_hf.conversion import conversions

    return conversions(model, keys)


def _patch_trainer(module: ModuleType) -> None:
    from fixkit_hf.trainer import patch_class

    patch_class(module.Trainer)


def _patch_peft(module: ModuleType) -> None:
    from fixkit_hf.peft_events import patch_classes

    patch_classes(module)


def _patch_accelerator(module: ModuleType) -> None:
    from fixkit_hf.accelerator import patch_class

    patch_class(module.Accelerator)
