"""Fits a base model's checkpoint to a model that PEFT has given LoRA adapters."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.fixes.init import state
from fixkit.fixes.init.tensor_refs import Submodule, TensorRef

_BASE = re.compile(r"(?<![^.])(base_layer|original_module)\.")
_COPY = re.compile(r"(?<![^.])modules_to_save\.[^.]+\.")
_ADAPTER = re.compile(r"(?<![^.])lora_(embedding_)?[AB]\.")
_REMEDY = "Load the weights before adding adapters."


def has_adapters(model: nn.Module) -> bool:
    """Whether PEFT has wrapped a layer of ``model``."""
    return any("base_layer" in module._modules for module in model.modules())


def base_name(name: str) -> str:
    """Return the name that a base weight had before PEFT wrapped its layer."""
    return _BASE.sub("", name)


def original_name(name: str) -> str:
    """Return the name of the weight that a ``modules_to_save`` weight is a copy of."""
    return _COPY.sub("original_module.", name)


def base_names(
    part: Submodule, refs: Sequence[TensorRef], keys: Iterable[str], early: bool
) -> dict[str, str]:
    """Map the name of each tensor that the source should fill to its name in that source.

    Adapters are left out if the source is a base model's. ``early`` is as in ``make_plan``.
    """
    keys_have_adapters = any(_BASE.search(key) or _ADAPTER.search(key) for key in keys)
    if keys_have_adapters or not has_adapters(part.module):
        return {ref.name: ref.name for ref in refs}
    if (reason := _depends_on_base(part)) is not None:
        raise FixkitError(
            f"A base checkpoint cannot be loaded under these adapters: {reason}. {_REMEDY}"
        )
    if empty := [ref.name for ref in refs if _ADAPTER.search(ref.name) and state.lacks_values(ref)]:
        raise FixkitError(
            f"The adapters have no values ({listed(empty)}), and the checkpoint has none for them. "
            + _REMEDY
        )
    by_name = {ref.name: ref for ref in refs}
    return {
        ref.name: base_name(_COPY.sub("", ref.name))
        for ref in refs
        if not _ADAPTER.search(ref.name)
        if not _COPY.search(ref.name) or _is_untrained_copy(ref, by_name, early)
    }


def _is_untrained_copy(ref: TensorRef, by_name: dict[str, TensorRef], early: bool) -> bool:
    """Whether a ``modules_to_save`` copy still equals its original. If not, it was trained."""
    original = by_name.get(original_name(ref.name))
    if state.lacks_values(ref) or original is None:
        return True
    if early or not (ref.is_plain and original.is_plain):
        raise FixkitError(
            f"In a sharded model, fixkit cannot tell whether {ref.name} was trained. {_REMEDY}"
        )
    return not original.tensor.is_meta and torch.allclose(
        ref.local, original.local.to(ref.local), rtol=0, atol=0, equal_nan=True
    )


def _depends_on_base(part: Submodule) -> str | None:
    # PEFT keeps its config at the top of what it wraps, which may be more than this part.
    holders = [m for m in part.root.modules() if part.module in m.modules()] if part.prefix else []
    modules = (*holders, *part.module.modules())
    configs = [c for m in modules for c in vars(m).get("peft_config", {}).values()]
    for config in configs:
        start = getattr(config, "init_lora_weights", None)
        if type(config).__name__ != "LoraConfig":
            return f"they come from a {type(config).__name__}, and only LoRA is supported"
        if start not in (True, False, "gaussian"):
            return f"init_lora_weights={start!r} made them from the weights that were there"
        for option in ("use_dora", "trainable_token_indices", "layer_replication"):
            if getattr(config, option, None):
                return f"{option} made them from the weights that were there"
    if any(vars(module).get("merged_adapters") for module in part.module.modules()):
        return "they are merged into the weights"
    return None if configs else "their config is not on the model"
