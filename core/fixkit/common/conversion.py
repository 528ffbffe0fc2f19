"""Gives a checkpoint the names and layout of a model whose library converts it as it loads."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fixkit.common import meta_replica
from fixkit.common.lazy_tensor import LazyTensor
from fixkit.common.modules import unwrapped_name
from fixkit.common.text import listed
from fixkit.errors import FixkitError

Conversion = Callable[[Callable[[str], Tensor]], Mapping[str, Tensor]]
"""Takes a function that reads a key of the checkpoint, and returns tensors by the model's names."""

FindConversions = Callable[..., Sequence[Conversion] | None]
"""The hook ``fixkit_convert_weights``."""


def converted(
    stored: Mapping[str, LazyTensor], model: nn.Module, find: FindConversions
) -> dict[str, LazyTensor]:
    """Return ``stored`` as the transformers model in ``model`` would load it. No value is read."""
    best: Sequence[Conversion] = ()
    parts = {} if _fits(stored, model) else pretrained_models(model)
    if not any(_fits(stored, part) for part in parts.values()):
        # Beside a teacher of another architecture, the checkpoint is that of the one it fits best.
        found = (find(model=_replica(part), keys=list(stored)) or () for part in parts.values())
        best = max(found, key=len, default=())
    converter = _Converter(stored)
    made = {name: tensor for conversion in best for name, tensor in converter.plan(conversion)}
    return {key: tensor for key, tensor in stored.items() if key not in converter.used} | made


def pretrained_models(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost transformers models in ``model``, by the prefix of their tensors."""
    if meta_replica.is_pretrained(model):
        return {"": model}
    return {
        unwrapped_name(f"{name}.{prefix}"): found
        for name, child in model.named_children()
        for prefix, found in pretrained_models(child).items()
    }


def _fits(stored: Mapping[str, LazyTensor], model: nn.Module) -> bool:
    """Whether every key is the name of a tensor of that shape, so that there is nothing to do."""
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    shapes = {unwrapped_name(name): tensor.shape for name, tensor in tensors}
    return all(shapes.get(unwrapped_name(key)) == tensor.shape for key, tensor in stored.items())


def _replica(model: nn.Module) -> nn.Module:
    """Return the model without values or wrappers. None of the user's constructors is run."""
    built = meta_replica.build_on_meta(model) if meta_replica.is_transformers_own(model) else None
    return meta_replica.copy_to_meta(model, {}) if built is None else built


class _Converter:
    """Runs the conversions of one checkpoint on demand, and keeps only the last one's result.

    Attributes:
        used: The keys that the conversions read.
    """

    def __init__(self, stored: Mapping[str, LazyTensor]) -> None:
        self.used: set[str] = set()
        self._stored = stored
        self._last: tuple[Conversion, Mapping[str, Tensor]] | None = None

    def plan(self, conversion: Conversion) -> Iterator[tuple[str, LazyTensor]]:
        """Yield what a conversion makes, from a dry run on meta tensors."""
        inputs: dict[str, Tensor] = {}

        def read_meta(key: str) -> Tensor:
            stored = self._stored[key]
            inputs[key] = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            return inputs[key]

        try:
            outputs = conversion(read_meta)
        except Exception as error:  # The library's operations may raise anything.
            raise FixkitError(
                f"The checkpoint's {listed(inputs)} cannot be converted to the model's layout "
                f"({error}). Check that it is complete, and build the model from its config."
            ) from error
        self.used.update(inputs)
        key_of = {id(tensor): key for key, tensor in inputs.items()}
        for name, tensor in outputs.items():
            if id(tensor) in key_of:  # Only renamed, so it is still read a block at a time.
                yield name, dataclasses.replace(self._stored[key_of[id(tensor)]], key=name)
            else:
                copy = partial(self._copy, conversion, name)
                yield name, LazyTensor(name, tuple(tensor.shape), tensor.dtype, object(), copy)

    def _copy(self, conversion: Conversion, name: str, out: Tensor, start: int) -> None:
        if self._last is None or self._last[0] is not conversion:
            self._last = None  # Freed before the next is made.
            with torch.device("cpu"):
                made = conversion(lambda key: self._stored[key].read())
            self._last = conversion, {key: tensor.contiguous() for key, tensor in made.items()}
        LazyTensor.of(name, self._last[1][name]).copy_into(out, start)
