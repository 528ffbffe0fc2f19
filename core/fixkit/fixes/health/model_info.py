"""Reads a model's setup: eval mode, dropout, activation checkpointing, and where it came from."""

import math
from collections.abc import Iterator

from torch import nn

from fixkit.common.hooks import TransientHook
from fixkit.common.tensors import full_numel

_DROPOUT_RATES = ("dropout", "attention_dropout", "hidden_dropout", "activation_dropout")
# Attributes that transformers sets in from_pretrained, and not on a model made from a config.
_FROM_PRETRAINED_ATTRS = ("_weight_conversions", "_device_mesh")


def modules_in_eval_mode(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the outermost modules that are in eval mode."""
    if not model.training:
        yield name, model
        return
    for child_name, child in model.named_children():
        yield from modules_in_eval_mode(child, f"{name}.{child_name}" if name else child_name)


def has_dropout(module: nn.Module) -> bool:
    """Whether the module itself applies dropout in train mode."""
    names = ("p",) if isinstance(module, nn.modules.dropout._DropoutNd) else _DROPOUT_RATES
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in names)


def is_checkpointed(module: nn.Module) -> bool:
    """Whether transformers' activation checkpointing is turned on for this module."""
    return vars(module).get("gradient_checkpointing") is True


def params_in_reentrant_checkpoints(model: nn.Module) -> list[str]:
    """Name the trainable parameters of reentrant checkpoints, if the embeddings are frozen.

    Such a checkpoint computes gradients only if one of its inputs requires one.
    """
    embedding = next((m for m in model.modules() if isinstance(m, nn.Embedding)), model)
    if any(parameter.requires_grad for parameter in embedding.parameters(recurse=False)):
        return []
    if _has_embedding_hook(model):
        return []
    inside = {id(p) for block in _reentrant_blocks(model) for p in block.parameters()}
    return [name for name, p in model.named_parameters() if p.requires_grad and id(p) in inside]


def uniform_loss(model: nn.Module) -> float | None:
    """Return ln(vocabulary), the loss of a uniform guess, if the model's config has the size."""
    for module in model.modules():
        size = getattr(vars(module).get("config"), "vocab_size", None)
        if isinstance(size, int) and size > 1:
            return math.log(size)
    return None


def is_from_pretrained(model: nn.Module) -> bool:
    """Whether ``from_pretrained`` made the model. In old releases its name is the only sign."""
    return any(
        any(attr in vars(module) for attr in _FROM_PRETRAINED_ATTRS)
        or not hasattr(module, "_tp_plan")
        for module in model.modules()
        if vars(module).get("name_or_path")
    )


def predicts_tokens(model: nn.Module) -> bool:
    """False for a backbone under a new head, whose loss has nothing to do with the vocabulary."""
    owners = (m for m in model.modules() if hasattr(type(m), "get_output_embeddings"))
    getters = [module.get_output_embeddings for module in owners]
    return not getters or any(callable(get) and get() is not None for get in getters)


def count_body_parameters(model: nn.Module) -> int:
    """Return roughly the model's size without its embeddings and its head, also under ZeRO-3."""
    total = sum(full_numel(p) for p in model.parameters() if not nn.parameter.is_lazy(p))
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding))
    return total - 2 * max((m.num_embeddings * m.embedding_dim for m in tables), default=0)


def has_hidden_layer(model: nn.Module) -> bool:
    """False for a linear model, which can start from zeros."""
    return sum(isinstance(module, nn.Embedding | nn.Linear) for module in model.modules()) > 1


def _has_embedding_hook(model: nn.Module) -> bool:
    """Whether a hook, such as that of ``enable_input_require_grads``, is on an embedding."""
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    hooks = (hook for module in embeddings for hook in module._forward_hooks.values())
    return not all(isinstance(hook, TransientHook) for hook in hooks)


def _reentrant_blocks(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        if getattr(vars(module).get("checkpoint_impl"), "name", "") == "REENTRANT":
            yield module
        elif module.training and is_checkpointed(module):
            options = getattr(vars(module).get("_gradient_checkpointing_func"), "keywords", {})
            inner = (m for m in module.modules() if m is not module)
            if options.get("use_reentrant") is False or any(map(is_checkpointed, inner)):
                continue
            # The flag is on each block, or in older models on the owner of the list of blocks.
            lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
            yield from lists if lists else (module,)
