"""Resizes the embeddings and the LM head in place, and finds frozen, untrained embeddings."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fixkit.common.modules import is_trainable
from fixkit.common.rng import preserve_rng_state
from fixkit.fixes.tokenizer.model import TextModel, is_resizable, layer_of, table_size
from fixkit.fixes.tokenizer.vocabulary import Vocabulary

_SENTINEL_SIZE = 1_000_003

_CLOSE = 0.05
"""Embeddings count as equal within this fraction of the median distance from the mean."""


def unsupported_reason(model: TextModel) -> str | None:
    """Return why the embeddings cannot be resized in place, or None if they can."""
    for table in model.tables:
        layer = layer_of(table)
        weight = layer._parameters.get("weight")
        if weight is None or weight.ndim != 2 or not is_resizable(weight):
            return "their weights are quantised or sharded"
        if not isinstance(layer, nn.Embedding | nn.Linear):
            return f"a {type(layer).__name__} is not a layer that fixkit can resize"
    sizes = {table_size(table) for table in model.tables}
    sizes.add(getattr(model.config, "vocab_size", model.vocab_size))
    if len(sizes) > 1:
        return f"the embedding, head and config differ in size ({sorted(sizes)})"
    return None


def resize_embeddings(
    model: TextModel, size: int, optimizers: Sequence[torch.optim.Optimizer]
) -> bool:
    """Extend or cut each tensor's vocabulary axis to ``size``, keeping the tensor objects.

    A new embedding is the mean of the old ones. That needs no random numbers, is the same on every
    rank, and gives a new token the mean logit, so the old tokens' probabilities hardly move.

    Returns:
        Whether an optimizer's state could not be extended, and was reset.
    """
    old, axes = model.vocab_size, _vocabulary_axes(model)
    # Everything is allocated first, so that running out of memory changes nothing.
    values: list[tuple[torch.Tensor, torch.Tensor]] = []
    shared: dict[Hashable, torch.Tensor] = {}
    stale = []
    for tensor, dim in axes:
        place: Hashable = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
        place = id(tensor) if tensor.is_meta else place  # There, every address is 0.
        if place not in shared:
            shared[place] = _extended(tensor, dim, size, _mean_along(tensor, dim))
        values.append((tensor, shared[place]))
        same_shape = [] if tensor.grad is None else [tensor.grad]
        for optimizer in optimizers:
            state = optimizer.state.get(tensor, {})
            tensors = [v for v in state.values() if isinstance(v, torch.Tensor) and v.numel() > 1]
            if all(v.shape == tensor.shape and v.is_floating_point() for v in tensors):
                same_shape += tensors
            else:  # Factored or quantised.
                stale.append((optimizer, tensor))
        values += [(t, _extended(t, dim, size, None)) for t in same_shape]

    for tensor, value in values:
        if tensor.requires_grad:
            # Autograd remembers a leaf's shape while any graph uses it, until its dtype changes.
            other = torch.float16 if value.dtype == torch.float32 else torch.float32
            tensor.data = value.new_empty(0, dtype=other)
        tensor.data = value
    for optimizer, tensor in stale:
        del optimizer.state[tensor]
    _update_sizes(model, [tensor for tensor, _ in axes], old, size)
    return bool(stale)


def _mean_along(tensor: torch.Tensor, dim: int = 0) -> torch.Tensor:
    """Return the mean along ``dim``, summed in high precision a few rows at a time."""
    dtype = torch.float32 if tensor.device.type == "mps" else torch.float64
    chunks = tensor.detach().split(1024, dim)
    sums = [chunk.sum(dim, keepdim=True, dtype=dtype) for chunk in chunks]
    return torch.stack(sums).sum(0) / tensor.shape[dim]


def _extended(tensor: torch.Tensor, dim: int, size: int, fill: torch.Tensor | None) -> torch.Tensor:
    if size < tensor.shape[dim]:
        return tensor.detach().narrow_copy(dim, 0, size)
    shape = list(tensor.shape)
    shape[dim] = size - shape[dim]
    extra = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
    if fill is not None:
        extra.copy_(fill)
    return torch.cat([tensor.detach(), extra.to_sparse(1) if tensor.is_sparse else extra], dim)


def _vocabulary_axes(model: TextModel) -> list[tuple[torch.Tensor, int]]:
    """Return each tensor that has a vocabulary axis, with that axis."""
    size = model.vocab_size
    found = [axis for table in model.tables for axis in _table_axes(table, size)]
    for path, name, dim in _declared_axes(model):
        try:
            module = model.module.get_submodule(path)
        except AttributeError:
            continue
        tensor = getattr(module, name, None)
        if isinstance(layer_of(module), nn.Embedding | nn.Linear) and name == "weight" and not dim:
            found += _table_axes(module, size)
        elif isinstance(tensor, torch.Tensor) and tensor.shape[dim : dim + 1] == (size,):
            found.append((tensor, dim))
    return list({id(tensor): (tensor, dim) for tensor, dim in found}.values())


def _update_sizes(model: TextModel, grown: list[torch.Tensor], old: int, new: int) -> None:
    """Update ``vocab_size`` and its like in the layers and the configs."""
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


def _table_axes(table: nn.Module, vocab_size: int) -> Iterator[tuple[torch.Tensor, int]]:
    """Yield the axes of an embedding or head, and of the copies and adapters that wrap it."""
    square = layer_of(table).get_parameter("weight").shape[1] == vocab_size
    for module in table.modules():
        for tensor in module.parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.Linear):
                if len(tensor) == vocab_size:
                    yield tensor, 0
            elif tensor.shape.count(vocab_size) == 1 and not square:
                yield tensor, tensor.shape.index(vocab_size)


def _declared_axes(model: TextModel) -> Iterator[tuple[str, str, int]]:
    """Build a meta-device replica with a sentinel vocabulary size, and find it in the shapes.

    This finds tensors that ``get_input_embeddings`` and ``get_output_embeddings`` miss, such as a
    logits bias or a decoder's own embedding, even if the hidden size equals the vocabulary's.
    """
    try:
        config = copy.deepcopy(model.module.config)
        _resize_config(config, model.vocab_size, _SENTINEL_SIZE)
        with preserve_rng_state(), torch.device("meta"):
            replica = type(model.module)(config)
    except Exception:  # It cannot be built from a config alone.
        return
    for path, module in replica.named_modules(remove_duplicate=False):
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and _SENTINEL_SIZE in tensor.shape:
                yield path, name, tensor.shape.index(_SENTINEL_SIZE)


def _resize_config(config: Any, old: int, new: int) -> None:
    for name, value in list(getattr(config, "__dict__", {}).items()):
        if "vocab_size" in name and value == old:
            setattr(config, name, new)
        elif hasattr(value, "get_text_config"):
            _resize_config(value, old, new)


def frozen_untrained(
    vocabulary: Vocabulary, model: TextModel, template_ids: list[int]
) -> list[int]:
    """Return the added tokens that this run will use but cannot learn.

    Args:
        vocabulary: The tokenizer's tokens.
        model: The model.
        template_ids: The tokens that the chat template writes.
    """
    added = sorted(number for number in vocabulary.added if number < model.vocab_size)
    if not added or not is_trainable(model.module):
        return []
    found: set[int] = set()
    for table in model.tables:
        weight = layer_of(table)._parameters.get("weight")
        if weight is None or weight.ndim != 2 or weight.is_meta or not is_resizable(weight):
            continue
        if not is_trainable(table):
            found.update(_untrained(weight.detach(), added, template_ids))
    only_pad = {vocabulary.id("pad")} - {vocabulary.id("eos"), *template_ids}
    return sorted(found - only_pad)


def _untrained(weight: torch.Tensor, added: list[int], template_ids: list[int]) -> list[int]:
    mean = _mean_along(weight).float()
    sample = weight[:: max(1, len(weight) // 1024)].float()
    close = _CLOSE * (sample - mean).norm(dim=1).median()
    vectors = weight[added].float()
    # Resizing puts new embeddings at the mean.
    at_mean = (vectors - mean).norm(dim=1) < close / 5
    found = [number for number, hit in zip(added, at_mean, strict=True) if hit]
    # Reserved embeddings decay to zero or drift together. Only those of the template matter.
    for index, number in enumerate(added):
        if number in template_ids:
            alike = int(((vectors - vectors[index]).norm(dim=1) < close).sum())
            if alike > 1 or vectors[index].norm() < close:
                found.append(number)
    return found
