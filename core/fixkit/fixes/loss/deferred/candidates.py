"""Picks, by their shapes, the layers and weights that may be the head of a model that names none.

A shape is only a hint. What a candidate's output goes to decides, in the first training step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from torch import nn

_MIN_EXPANSION = 3  # A fused query, key and value projection is up to this much wider.
_MIN_CLASSES = 1024
_PADDING = 0.8, 1.35  # A head's width over its embedding's, either of which may be padded.


def vocabulary_sizes(model: nn.Module) -> set[int]:
    """Return the sizes of the embeddings. Some may be tables of positions."""
    return {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}


def vocabulary_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Return, by name, the linear layers that are about as wide as an embedding is long."""
    layers, sizes = _linear_layers(model), vocabulary_sizes(model)
    tables = [m._parameters.get("weight") for m in model.modules() if isinstance(m, nn.Embedding)]
    tied = {id(table) for table in tables if table is not None}
    inner, last = _inner_layers(layers), next(reversed(layers), None)

    def fits(path: str, layer: nn.Linear) -> bool:
        if id(layer._parameters.get("weight")) in tied:
            return True
        if layer.out_features in sizes and layer.out_features > layer.in_features:
            return path == last or path not in inner
        return path not in inner and _is_wide(layer) and _is_near(layer.out_features, sizes)

    return {path: layer for path, layer in layers.items() if fits(path, layer)}


def widest_layer(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the layer, if any, that is wider than the rest. The input need not be text."""
    layers = _linear_layers(model)
    width = max((layer.out_features for layer in layers.values()), default=0)
    widest = {path: layer for path, layer in layers.items() if layer.out_features == width}
    if width < _MIN_CLASSES or len(widest) > 1 or widest.keys() & _inner_layers(layers):
        return {}
    return {path: layer for path, layer in widest.items() if _is_wide(layer)}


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
        if weight is not None
        and not isinstance(weight, nn.UninitializedParameter)
        and weight.dim() == 2
        and weight.is_floating_point()
    }


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {path: m for path, m in model.named_modules() if isinstance(m, nn.Linear)}


def _inner_layers(layers: Mapping[str, nn.Linear]) -> set[str]:
    """Return the layers whose output another seems to take: whole or, in a gated MLP, halved.

    Each layer is taken to read the nearest ones of a fitting width, in the tree of modules.
    """
    made: dict[tuple[str, int], list[str]] = defaultdict(list)
    for path, layer in layers.items():
        for parent in _parents(path):
            made[parent, layer.out_features].append(path)
    taken: set[tuple[str, int]] = set()
    for path, layer in layers.items():
        widths = layer.in_features, 2 * layer.in_features
        for parent in _parents(path):
            keys = {(parent, w) for w in widths if made.get((parent, w), [path]) != [path]}
            taken |= keys
            if keys:
                break
    return {path for key in taken for path in made[key]}


def _parents(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition(".")[0]
        yield path


def _is_wide(layer: nn.Linear) -> bool:
    return layer.out_features > _MIN_EXPANSION * layer.in_features


def _is_near(width: int, sizes: Collection[int]) -> bool:
    return any(_PADDING[0] * size <= width <= _PADDING[1] * size for size in sizes)
