"""Describes an ``Accelerator`` or a ``Trainer`` in the terms of ``fixkit.Run``."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fixkit.adapting import tokenizer_of, unwrap_model, unwrap_optimizer
from fixkit_hf.columns import masks_named_by
from fixkit_hf.overrides import unpatched_method

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SHARDING = {"FSDP": "fsdp", "DEEPSPEED": "deepspeed"}
# Asking the trainer for its optimizer's class would, for some, put hooks on the model.
_OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adamw_torch": torch.optim.AdamW,
    "adamw_torch_fused": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
_STEP = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs", "get_batch_samples")
_TRAINERS = ("transformers.trainer", "transformers.trainer_seq2seq")


def of_accelerator(accelerator: Any, optimizers: Iterable[Any]) -> dict[str, Any]:
    """Return the fields of a ``Run`` that an accelerator and its optimizers determine."""
    unsharded = "ddp" if accelerator.num_processes > 1 else "none"
    return {
        "scaler": accelerator.scaler is not None and accelerator.scaler.is_enabled(),
        "device": accelerator.device,
        "autocast": _AUTOCAST.get(accelerator.mixed_precision) if accelerator.native_amp else None,
        "optimizers": [unwrap_optimizer(optimizer) for optimizer in optimizers],
        "sharding": _SHARDING.get(accelerator.distributed_type.value, unsharded),
        "rank": accelerator.process_index,
    }


def of_trainer(trainer: Any, model: nn.Module) -> dict[str, Any]:
    """Return the fields of a ``Run`` that a trainer determines for ``model``."""
    is_current = model is trainer.model  # Not so for one that model_init has just made.
    optimizers = [trainer.optimizer] if is_current and trainer.optimizer is not None else []
    chosen = getattr(trainer, "optimizer_cls_and_kwargs", None)
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    evaluated = trainer.eval_dataset
    evaluated = list(evaluated.values()) if isinstance(evaluated, dict) else [evaluated]
    options = {"eps": trainer.args.adam_epsilon, "fused": name == "adamw_torch_fused"}
    named = _optimizer_class(name), options if "adamw" in name else {}
    optimizer_class, options = chosen or named
    tokenizer = getattr(trainer, "processing_class", vars(trainer).get("tokenizer"))
    if tokenizer is None:
        tokenizer = tokenizer_of(trainer.data_collator, trainer.train_dataset)
    return {
        **of_accelerator(trainer.accelerator, optimizers),
        "optimizer_class": optimizer_class,
        "optimizer_options": options,
        # transformers 5 unscales to log the gradients' norm, even if it does not clip them.
        "unscales": bool(trainer.args.max_grad_norm) or hasattr(trainer, "_get_grad_norm"),
        "wrapped": is_current and trainer.model_wrapped is not model,
        "companions": [
            (name, value)
            for name, value in vars(trainer).items()
            if isinstance(value, nn.Module) and name not in ("model", "model_wrapped", "deepspeed")
        ],
        "tokenizer": tokenizer,
        "datasets": [data for data in (trainer.train_dataset, *evaluated) if data is not None],
        "decided_masks": masks_named_by(type(trainer)),
        "own_loss": _trains_own_loss(trainer, model),
    }


def _optimizer_class(name: str) -> Any:
    if name == "adamw_hf":  # The default of transformers 4.31.
        return importlib.import_module("transformers.optimization").AdamW
    return _OPTIMIZERS.get(name, torch.optim.Optimizer)


def _trains_own_loss(trainer: Any, model: nn.Module) -> bool:
    """Whether batches go unchanged to a transformers model, and its loss is the one trained."""
    base: Any = (model := unwrap_model(model))
    base = base.get_base_model() if hasattr(type(base), "get_base_model") else base
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(base).__mro__):
        return False
    if any(getattr(trainer, name, None) for name in ("compute_loss_func", "label_smoother")):
        return False
    if getattr(trainer.args, "predict_with_generate", False):
        return False
    methods = (unpatched_method(trainer, name) for name in _STEP if hasattr(trainer, name))
    return all(getattr(method, "__module__", None) in _TRAINERS for method in methods)
