"""The parts of a model that depend on its tokenizer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fixkit.common.tensors import is_bnb_quantized, is_dense, is_sharded


@dataclass(frozen=True)
class TextModel:
    """A model that takes token ids.

    Attributes:
        module: The model, without any wrapper.
        embedding: Its token embedding, or PEFT's wrapper around it.
        head: Its LM head, if it predicts this tokenizer's tokens.
    """

    module: nn.Module
    embedding: nn.Module
    head: nn.Module | None

    @property
    def tables(self) -> list[nn.Module]:
        """The embedding and the head."""
        return [self.embedding] if self.head is None else [self.embedding, self.head]

    @property
    def vocab_size(self) -> int:
        """The number of ids that both the embedding and the head cover."""
        return min(table_size(table) for table in self.tables)

    @property
    def config(self) -> Any:
        """The config that holds the ids of the text model, or None."""
        config = getattr(self.module, "config", None)
        return config.get_text_config() if config and hasattr(config, "get_text_config") else config

    @property
    def generation(self) -> Any:
        """The generation config, if the model generates this tokenizer's tokens."""
        can_generate = getattr(self.module, "can_generate", lambda: True)
        if self.head is None or not can_generate():
            return None
        return getattr(self.module, "generation_config", None)

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.module, "config", None), "is_encoder_decoder", False))

    @property
    def placeholder_ids(self) -> set[int]:
        """The ids, such as an image token's, that the model may replace before it embeds them."""
        configs = (getattr(self.module, "config", None), self.config)
        return {
            value
            for config in configs
            for name, value in getattr(config, "__dict__", {}).items()
            if name.endswith(("_token_id", "_token_index")) and isinstance(value, int)
            if name.partition("_")[0] not in ("bos", "eos", "pad")
        }

    def ids(self, role: str) -> list[int]:
        """Return the ids that the configs give to a role."""
        return list(dict.fromkeys(ids_in(self.config, role) + ids_in(self.generation, role)))


def find_models(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that have ``get_input_embeddings``."""
    # Looked up on the class, since a wrapper may forward attributes to the model inside it.
    if hasattr(type(module), "get_input_embeddings"):
        yield module
    else:
        for child in module.children():
            yield from find_models(child)


def describe(module: nn.Module, ordinary_size: int) -> TextModel | None:
    """Return the parts of ``module``, or None if its input is not tokens."""
    embedding = _call_getter(module, "get_input_embeddings")
    if embedding is None or not isinstance(layer_of(embedding), nn.Embedding):
        return None
    head = _call_getter(module, "get_output_embeddings")
    if head is not None and table_size(head) < min(ordinary_size, table_size(embedding)):
        head = None  # It predicts something else, such as audio codes or another language.
    return TextModel(module, embedding, head)


def ids_in(config: Any, role: str) -> list[int]:
    """Return a config's id for a role as a list, which is empty if there is none."""
    value = getattr(config, f"{role}_token_id", None)
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def layer_of(table: nn.Module) -> nn.Module:
    """Return the layer that holds a table's weight, under any of PEFT's wrappers."""
    layers = (module for module in table.modules() if "weight" in module._parameters)
    return next(layers, table)


def table_size(table: nn.Module) -> int:
    """Return the number of ids that an embedding or a head covers."""
    layer = layer_of(table)
    weight = layer._parameters.get("weight")
    if weight is not None and weight.ndim == 2 and is_resizable(weight):
        return len(weight)
    return int(getattr(layer, "num_embeddings", None) or getattr(layer, "out_features", 0))


def is_resizable(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds all of its values as floats: it is neither quantised nor sharded."""
    return (
        is_dense(tensor.data)
        and tensor.is_floating_point()
        and tensor.element_size() > 1
        and not (is_bnb_quantized(tensor) or is_sharded(tensor))
    )


def _call_getter(module: nn.Module, method: str) -> nn.Module | None:
    try:
        answer = getattr(module, method)()
    except (AttributeError, NotImplementedError):
        return None
    return answer if isinstance(answer, nn.Module) else None
