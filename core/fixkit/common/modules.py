"""Looks through the wrappers around a model, and says what state it is in."""

from torch import nn

from fixkit.common.tensors import is_sharded

WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""Where ``torch.compile``, activation checkpointing and FSDP1 keep the module that they wrap."""


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model under DDP, ``DataParallel`` and ``torch.compile``. It runs without them."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap_model(compiled)


def wrapped_module(module: nn.Module) -> nn.Module:
    """Return the module inside any of ``WRAPPED_CHILDREN``, to look at: it may not run alone."""
    inner = next((module._modules[n] for n in WRAPPED_CHILDREN if n in module._modules), None)
    return module if inner is None else wrapped_module(inner)


def unwrapped_name(name: str) -> str:
    """Return a dotted name as it was before any of those wrappers."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_CHILDREN)


def is_trainable(module: nn.Module) -> bool:
    """Whether any parameter requires a gradient. A model with none is taken for a teacher."""
    return any(parameter.requires_grad for parameter in module.parameters())


def on_meta(model: nn.Module) -> bool:
    """Whether any tensor of the model is on the meta device."""
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 manages this module's own parameters."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def has_shards(model: nn.Module) -> bool:
    """Whether FSDP, tensor parallelism or ZeRO-3 has been applied to any part of ``model``."""
    return any(map(is_fsdp_managed, model.modules())) or any(map(is_sharded, model.parameters()))


def is_offloaded(module: nn.Module) -> bool:
    """Whether an accelerate hook brings this module's weights in for each forward pass."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(one, "offload", False) for one in getattr(hook, "hooks", [hook]))


def is_peft_model(module: object) -> bool:
    """Whether this is a ``PeftModel``. Its class is asked, since wrappers pass attributes on."""
    return hasattr(type(module), "get_base_model")
