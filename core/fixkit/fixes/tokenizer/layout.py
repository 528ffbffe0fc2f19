"""Finds every tensor and number in a model that follows the size of its vocabulary."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fixkit.fixes.tokenizer.model import TextModel, is_plain, layer_of, rows_of

_TELLTALE = 1_000_003


def obstacle(model: TextModel) -> str | None:
    """Return the reason why the model's vocabulary cannot grow in place, if there is one."""
    for table in model.tables:
        layer = layer_of(table)
        weight = layer._parameters.get("weight")
        if weight is None or weight.ndim != 2 or not is_plain(weight):
            return "their weights are quantised or sharded"
        if not isinstance(layer, nn.Embedding | nn.Linear):
            return f"a {type(layer).__name__} is not a layer that fixkit can extend"
    sizes = {rows_of(table) for table in model.tables}
    sizes.add(getattr(model.config, "vocab_size", model.rows))
    if len(sizes) > 1:
        return f"the embedding, head and config differ in size ({sorted(sizes)})"
    return None


def vocabulary_axes(model: TextModel) -> list[tuple[torch.Tensor, int]]:
    """Return each tensor that has one entry a token, with the dimension that counts tokens."""
    found = [axis for table in model.tables for axis in _table_axes(table, model.rows)]
    for path, name, dim in _declared_axes(model):
        try:
            module = model.module.get_submodule(path)
        except AttributeError:
            continue
        tensor = getattr(module, name, None)
        if isinstance(layer_of(module), nn.Embedding | nn.Linear) and name == "weight" and not dim:
            found += _table_axes(module, model.rows)
        elif isinstance(tensor, torch.Tensor) and tensor.shape[dim : dim + 1] == (model.rows,):
            found.append((tensor, dim))
    return list({id(tensor): (tensor, dim) for tensor, dim in found}.values())


def record_size(model: TextModel, grown: list[torch.Tensor], old: int, new: int) -> None:
    """Update the sizes that the layers and configs remember."""
    changed = {id(tensor) for tensor in grown}
    for module in model.module.modules():
        names = ["vocab_size"]
        layer = layer_of(module)
        if id(layer._parameters.get("weight")) in changed:
            is_embedding = isinstance(layer, nn.Embedding)
            names += ["num_embeddings", "in_features"] if is_embedding else ["out_features"]
        for name in names:
            if vars(module).get(name) == old:
                setattr(module, name, new)
        if "config" in vars(module):
            _resize_config(module.config, old, new)


def _table_axes(table: nn.Module, rows: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield the axes of an embedding or head, and of the copies and adapters that wrap it."""
    square = layer_of(table).get_parameter("weight").shape[1] == rows
    for module in table.modules():
        for tensor in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.Linear):
                if len(tensor) == rows:
                    yield tensor, 0
            elif tensor.shape.count(rows) == 1 and not square:
                yield tensor, tensor.shape.index(rows)


def _declared_axes(model: TextModel) -> Iterator[tuple[str, str, int]]:
    """Build the model without weights, at a telltale size, and see where that size turns up.

    This finds what the model's accessors do not name, such as a logits bias or a decoder's own
    embedding, without taking a hidden size that happens to be equal for the vocabulary's.
    """
    try:
        config = copy.deepcopy(model.module.config)
        _resize_config(config, model.rows, _TELLTALE)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            twin = type(model.module)(config)
    except Exception:  # Not built from a config alone, so its accessors are all there is.
        return
    for path, module in twin.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and _TELLTALE in tensor.shape:
                yield path, name, tensor.shape.index(_TELLTALE)


def _resize_config(config: Any, old: int, new: int) -> None:
    for name, value in list(getattr(config, "__dict__", {}).items()):
        if "vocab_size" in name and value == old:
            setattr(config, name, new)
        elif hasattr(value, "get_text_config"):
            _resize_config(value, old, new)
