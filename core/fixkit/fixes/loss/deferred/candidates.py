"""Picks, by their shapes, the layers and weights that may be the head of a model that names none.

A shape is only a hint. What a candidate's output goes to decides, in the first training step.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import nn

_MIN_EXPANSION = 3  # A fused query, key and value projection is up to this much wider.
_MIN_CLASSES = 1024
_PADDING = 0.8, 1.35  # A head's width over its embedding's, either of which may be padded.


def vocabulary_sizes(modules: Sequence[nn.Module]) -> set[int]:
    """Return the sizes of the embeddings. Some may be tables of positions."""
    return {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}


def vocabulary_layers(modules: Sequence[nn.Module]) -> list[nn.Linear]:
    """Return the linear layers that are about as wide as an embedding is long."""
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    sizes = vocabulary_sizes(modules)
    tables = {id(m._parameters.get("weight")) for m in modules if isinstance(m, nn.Embedding)}
    last = _last_layers(layers)
    return [
        layer
        for layer in layers
        if id(layer._parameters.get("weight")) in tables - {id(None)}
        or (layer is layers[-1] and layer.out_features in sizes)
        or (layer in last and _is_near(layer.out_features, sizes))
    ]


def widest_layer(modules: Sequence[nn.Module]) -> nn.Linear | None:
    """Return the one layer that is wider than the rest, as in a model whose input is not text."""
    layers = [module for module in modules if isinstance(module, nn.Linear)]
    width = max((layer.out_features for layer in layers), default=0)
    widest = [layer for layer in layers if layer.out_features == width >= _MIN_CLASSES]
    return widest[0] if len(widest) == 1 and widest[0] in _last_layers(layers) else None


def vocabulary_weights(module: nn.Module, sizes: Collection[int]) -> list[str]:
    """Return the names of a module's own matrices with a row or a column for each token."""
    if isinstance(module, nn.Embedding):
        return ["weight"] if module.num_embeddings > module.embedding_dim else []
    return [
        name
        for name, shape in matrix_shapes(module).items()
        if _is_near(max(shape), sizes) and max(shape) > _MIN_EXPANSION * min(shape)
    ]


def matrix_shapes(module: nn.Module) -> dict[str, Sequence[int]]:
    """Return the shapes of a module's own floating-point matrices, by name."""
    return {
        name: weight.shape
        for name, weight in module._parameters.items()
        if type(weight) is not nn.UninitializedParameter
        and weight is not None
        and weight.dim() == 2
        and weight.is_floating_point()
    }


def _last_layers(layers: Sequence[nn.Linear]) -> set[nn.Linear]:
    """Return the wide layers whose output no other could take: whole or, in a gated MLP, halved."""
    taken = {factor * layer.in_features for layer in layers for factor in (1, 2)}
    return {
        layer
        for layer in layers
        if layer.out_features > _MIN_EXPANSION * layer.in_features
        and layer.out_features not in taken
    }


def _is_near(width: int, sizes: Collection[int]) -> bool:
    return any(_PADDING[0] * size <= width <= _PADDING[1] * size for size in sizes)
