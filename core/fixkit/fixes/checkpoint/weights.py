"""A model's parameters, and what a PEFT adapter's files hold of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fixkit.common.conversion import pretrained_models
from fixkit.common.modules import WRAPPED_CHILDREN, is_peft_model
from fixkit.common.optimizers import optimizer_params
from fixkit.common.tensors import is_plain, is_sharded

_WRAPPED_BY_PEFT = ("model", "base_layer", "original_module")
_EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass(eq=False)
class Weight:
    """One floating-point parameter.

    Attributes:
        tensor: The parameter.
        names: All its names, without the wrappers of torch. A tied one has several.
        in_base: Whether it is the model's own, and not added by PEFT.
        trained: Whether an optimizer updates it.
    """

    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)
    in_base: bool = False
    trained: bool = False


def weights_of(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> list[Weight]:
    """Return the parameters that the model uses, apart from quantised ones."""
    found: dict[int, Weight] = {}
    for name, tensor, in_base in _walk(model, "", True):
        if tensor.is_floating_point() and (is_plain(tensor) or is_sharded(tensor)):
            weight = found.setdefault(id(tensor), Weight(tensor))
            weight.names.append(name)
            weight.in_base |= in_base
    # An optimizer that holds none of them has master copies, and tells nothing.
    held = found.keys() & set(map(id, optimizer_params(optimizers))) or found.keys()
    for key, weight in found.items():
        weight.trained = weight.tensor.requires_grad and key in held
    return list(found.values())


def adapter_model(model: nn.Module) -> Any:
    """Return the module in ``model`` whose ``save_pretrained`` writes only adapters, if any."""
    for module in model.modules():
        if is_peft_model(module) or vars(module).get("_hf_peft_config_loaded"):
            return module
    return None


def is_from_peft(module: nn.Module) -> bool:
    """Whether the module's class is, or extends, one of PEFT's."""
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def adapter_of(name: str, adapters: Sequence[str]) -> str | None:
    """Return the adapter that a parameter which PEFT added belongs to, if its name says."""
    return next((part for part in reversed(name.split(".")) if part in adapters), None)


def key_in_adapter(name: str, adapter: str) -> str:
    """Return the key that such a parameter has in its adapter's file."""
    before, _, after = f"{name}.".rpartition(f".{adapter}.")
    return f"{before.removesuffix('.modules_to_save')}.{after}".removesuffix(".")


def has_known_key(weight: Weight, holder: Any) -> bool:
    """Whether ``key_in_adapter`` holds. Other methods than LoRA save some in other forms."""
    if weight.in_base or ".modules_to_save." in weight.names[0]:
        return True
    config = holder.peft_config.get(adapter_of(weight.names[0], list(holder.peft_config)))
    is_lora = type(config).__name__ == "LoraConfig"
    return is_lora and any(f".lora_{half}." in weight.names[0] for half in "AB")


def left_out_of_adapter(holder: Any, weights: Sequence[Weight], resized: bool) -> list[Weight]:
    """Return the weights that ``save_pretrained`` will not write.

    Beside its own, PEFT writes the biases that its config trains, and the embeddings if they are
    resized or have an adapter.
    """
    configs = list(holder.peft_config.values())
    biases = any(getattr(config, "bias", "none") != "none" for config in configs)
    parts = (name.split(".") for weight in weights if not weight.in_base for name in weight.names)
    targeted = any(part in _EMBEDDINGS for path in parts for part in path if _is_lora(path))
    embeddings = set(map(id, embedding_parameters(holder))) if resized or targeted else set()
    return [
        weight
        for weight in weights
        if weight.in_base and id(weight.tensor) not in embeddings
        if not (biases and weight.names[0].endswith("bias"))
    ]


def embedding_parameters(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yield the parameters of the embeddings and LM heads of the transformers models in it."""
    for part in pretrained_models(model).values():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            try:
                layer = getattr(part, getter)()
            except (AttributeError, NotImplementedError):  # A model with no vocabulary.
                continue
            yield from layer.parameters() if isinstance(layer, nn.Module) else ()


def _is_lora(path: Sequence[str]) -> bool:
    return any(part.startswith("lora_") for part in path)


def _walk(
    module: nn.Module, prefix: str, in_base: bool
) -> Iterator[tuple[str, torch.Tensor, bool]]:
    is_peft = is_from_peft(module)
    is_top = is_peft_model(module)  # A script may have hung a head on it.
    for name, tensor in module._parameters.items():
        if tensor is not None and name != "_flat_param":
            # PEFT's first releases subclass the layer that they adapt.
            added = is_peft and not is_top and name not in ("weight", "bias")
            yield prefix + name, tensor, in_base and not added
    for name, child in module._modules.items():
        is_replaced = name == "original_module" and module._modules.get("modules_to_save")
        if child is not None and not is_replaced:
            path = prefix if name in WRAPPED_CHILDREN else f"{prefix}{name}."
            wraps = name != "prompt_encoder" if is_top else name in _WRAPPED_BY_PEFT
            yield from _walk(child, path, wraps if is_peft else in_base)
