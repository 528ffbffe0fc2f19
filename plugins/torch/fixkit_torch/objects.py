"""The models and scalers of this process. A plain loop hands them to nobody."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fixkit.adapting import unwrap_model

_BYTE_VOCABULARY = 256


class Objects:
    """Holds everything by weak reference.

    Attributes:
        scalers: The gradient scalers.
        loaded: The submodules that ``load_state_dict`` has given values.
    """

    def __init__(self) -> None:
        self.scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def add(self, module: nn.Module) -> None:
        """Record a module that may have children. It may be half built, and not yet hashable."""
        if not isinstance(module, torch.jit.ScriptModule):  # It runs no hooks.
            self._modules[id(module)] = module

    def language_models(self) -> list[nn.Module]:
        """Return the outermost ones, unwrapped. Of two that share parameters, only the larger."""
        modules = self._alive()
        inner = {id(child) for module in modules for child in module._modules.values()}
        roots = [unwrap_model(m) for m in modules if id(m) not in inner and is_language_model(m)]
        found = [(set(map(id, root.parameters())), root) for root in roots]
        models, taken = [], set[int]()
        for parameters, model in sorted(found, key=lambda pair: -len(pair[0])):
            if taken.isdisjoint(parameters):
                models.append(model)
                taken |= parameters
        return models

    def wrappers(self, model: nn.Module) -> Iterator[nn.Module]:
        """Yield the modules that hold ``model``, at any depth, such as DDP's."""
        for module in self._alive():
            if any(child is model for child in module._modules.values()):
                yield module
                yield from self.wrappers(module)

    def ddp_of(self, model: nn.Module) -> nn.Module | None:
        """Return the DDP wrapper that holds ``model``, if any."""
        wrappers = self.wrappers(model)
        return next((one for one in wrappers if isinstance(one, DistributedDataParallel)), None)

    def _alive(self) -> list[nn.Module]:
        modules = (reference() for reference in self._modules.valuerefs())
        return [module for module in modules if module is not None and "_modules" in vars(module)]


def is_language_model(model: nn.Module) -> bool:
    """Whether it embeds a vocabulary: a large one, or one that it also projects onto."""
    modules = list(model.modules())
    sizes = {module.num_embeddings for module in modules if isinstance(module, nn.Embedding)}
    if max(sizes, default=0) >= _BYTE_VOCABULARY:
        return True
    if sizes and any(hasattr(type(module), "get_input_embeddings") for module in modules):
        return True
    widths = {module.out_features for module in modules if isinstance(module, nn.Linear)}
    return any(abs(width - size) <= size // 8 for width in widths for size in sizes)


def entry_points(module: nn.Module) -> list[nn.Module]:
    """Return the embeddings, the layers with no values, and all that holds either."""
    below = [found for child in module.children() for found in entry_points(child)]
    is_empty = any(parameter.is_meta for parameter in module.parameters(recurse=False))
    return [module, *below] if below or is_empty or isinstance(module, nn.Embedding) else []
