"""Reads the part of each tensor that this rank holds, with no copy and no communication."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from fixkit.common.modules import is_offloaded

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PACKING = ("quant_state", "quant_storage")


def local(tensor: Tensor) -> Tensor | None:
    """Return the values on this rank as a plain tensor, or None if there are none to read."""
    if nn.parameter.is_lazy(tensor):
        return None
    shard = getattr(tensor, "ds_tensor", None)
    shard = getattr(tensor, "_local_tensor", tensor) if shard is None else shard
    values: Tensor = shard.data
    if type(values) is not Tensor or values.is_meta or not values.numel():
        return None
    if values.layout != torch.strided:
        values = values._values() if values.is_sparse else values.values()
    # FSDP frees the memory under a gathered parameter and keeps its shape.
    is_freed = values.device.type != "xla" and not values.untyped_storage().nbytes()
    return None if is_freed or not values.numel() else values


def has_gradient(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def may_be_nonzero(gradient: Tensor) -> bool:
    values = local(gradient)
    if values is None:
        return getattr(gradient, "_local_tensor", gradient).numel() > 0
    return bool(values.any())


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return for each tensor a wrapping sum of its bits, which nearly any update changes."""

    def total(values: Tensor) -> Tensor:
        values = torch.view_as_real(values) if values.is_complex() else values
        integers = _INTEGERS[values.element_size()]
        # A wider result would have torch convert the whole tensor first.
        return values.view(integers).sum(dtype=integers)

    return _summaries(tensors.items(), total)


def on_meta(model: nn.Module) -> list[str]:
    """Name the tensors that have no values, but for those that a hook brings in for each call."""
    offloaded = {part for m in model.modules() if is_offloaded(m) for part in m.modules()}
    return [
        name
        for prefix, module in model.named_modules()
        if module not in offloaded
        for name, tensor in (
            *module.named_parameters(prefix, recurse=False),
            *module.named_buffers(prefix, recurse=False),
        )
        if tensor.is_meta
    ]


def non_finite(weights: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Name the weights that hold NaN or +inf.

    -inf is how a mask is written, and a frozen scalar or vector at +inf is a bound.
    """
    by_name = dict(weights)
    return [
        name
        for name, top in _maxima(by_name.items()).items()
        if math.isnan(top)
        or (top == math.inf and (by_name[name].requires_grad or by_name[name].ndim > 1))
    ]


def nan_buffers(model: nn.Module) -> list[str]:
    return [name for name, top in _maxima(model.named_buffers()).items() if math.isnan(top)]


def numeric_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, but for packed bits, which can be stored as floats of any value."""
    packers = [m for m in model.modules() if any(mark in vars(m) for mark in _PACKING)]
    packed = {id(parameter) for module in packers for parameter in module.parameters(False)}
    for name, parameter in model.named_parameters():
        is_flat = bool(packers) and name.endswith("_flat_param")
        is_packed = id(parameter) in packed or hasattr(parameter, "quant_state") or is_flat
        if parameter.requires_grad or not is_packed:
            yield name, parameter


def _maxima(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """The maximum needs no memory, and is NaN if any value is."""
    floats = ((name, tensor) for name, tensor in tensors if tensor.dtype in _FLOATS)
    return _summaries(floats, torch.amax)


def _summaries(
    tensors: Iterable[tuple[str, Tensor]], reduce: Callable[[Tensor], Tensor]
) -> dict[str, float]:
    """Start every reduction before waiting for the first."""
    shards = ((name, local(tensor)) for name, tensor in tensors)
    pending = {name: reduce(values) for name, values in shards if values is not None}
    return {name: result.item() for name, result in pending.items()}
