"""Reads the part of each tensor that this rank holds, with no copy and no communication."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, distributed, nn

from fixkit.common.host_sync import to_host
from fixkit.common.modules import is_offloaded
from fixkit.common.tensors import is_zero3, local_shard

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BNB_4BIT_ATTRS = ("quant_state", "quant_storage")


def local_values(tensor: Tensor) -> Tensor | None:
    """Return the values on this rank as a plain tensor, or None if there are none to read."""
    if nn.parameter.is_lazy(tensor):
        return None
    values: Tensor = local_shard(tensor).data
    if type(values) is not Tensor or values.is_meta or not values.numel():
        return None
    if is_zero3(tensor):
        values = _without_padding(values, tensor)
    if values.layout != torch.strided:
        values = values._values() if values.is_sparse else values.values()
    # FSDP frees the memory under a gathered parameter and keeps its shape.
    is_freed = values.device.type != "xla" and not values.untyped_storage().nbytes()
    return None if is_freed or not values.numel() else values


def has_grad(tensor: Tensor) -> bool:
    """Whether ``grad`` is set, without the warning that torch gives for a non-leaf."""
    return tensor.is_leaf and tensor.grad is not None


def may_be_nonzero(gradient: Tensor) -> bool:
    """False only if this rank's shard is empty, or was read and is all zero."""
    values = local_values(gradient)
    if values is None:
        return local_shard(gradient).numel() > 0
    return values.dtype not in _FLOATS or bool(_magnitude(values) != 0)


def are_zeros(weights: Iterable[tuple[str, Tensor]]) -> bool:
    """Whether most tensors, with nearly all the values, are zeros. One large table is no sign."""
    by_name = dict(weights)
    floats = ((name, tensor) for name, tensor in by_name.items() if tensor.dtype in _FLOATS)
    magnitudes = _reduce_each(floats, _magnitude)
    zero = [name for name, top in magnitudes.items() if top == 0]
    return 2 * len(zero) > len(magnitudes) and fraction(zero, by_name) > 0.9


def fraction(names: Iterable[str], weights: Mapping[str, Tensor]) -> float:
    """Return the fraction of this rank's values that are in the named tensors."""
    built = ((name, t) for name, t in weights.items() if not nn.parameter.is_lazy(t))
    sizes = {name: local_shard(tensor).numel() for name, tensor in built}
    return sum(sizes.get(name, 0) for name in names) / max(sum(sizes.values()), 1)


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Return for each tensor a wrapping sum of its bits, which nearly any update changes."""

    def total(values: Tensor) -> Tensor:
        values = torch.view_as_real(values) if values.is_complex() else values
        integers = _INTEGERS[values.element_size()]
        # A wider result would have torch convert the whole tensor first.
        return values.view(integers).sum(dtype=integers)

    return _reduce_each(tensors.items(), total)


def meta_tensors(model: nn.Module) -> list[str]:
    """Name the tensors on the meta device, but for those that accelerate has offloaded."""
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
    """Name the buffers that hold NaN."""
    return [name for name, top in _maxima(model.named_buffers()).items() if math.isnan(top)]


def unpacked_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, but for 4-bit ones: stored as floats, their bits can read as NaN."""
    layers = [m for m in model.modules() if any(a in vars(m) for a in _BNB_4BIT_ATTRS)]
    packed = {id(parameter) for module in layers for parameter in module.parameters(False)}
    for name, parameter in model.named_parameters():
        is_flat = bool(layers) and name.endswith("_flat_param")
        is_packed = id(parameter) in packed or hasattr(parameter, "quant_state") or is_flat
        if parameter.requires_grad or not is_packed:
            yield name, parameter


def _without_padding(partition: Tensor, parameter: Any) -> Tensor:
    """ZeRO-3 gives each rank a partition of one size, and leaves the excess uninitialized."""
    rank = distributed.get_rank(getattr(parameter, "ds_process_group", None))
    return partition.view(-1)[: max(parameter.ds_numel - rank * partition.numel(), 0)]


def _magnitude(values: Tensor) -> Tensor:
    """Zero only if all the values are. ``any()`` and ``abs()`` would copy them."""
    return values.amax().abs() + values.amin().abs()


def _maxima(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """The maximum needs no memory, and is NaN if any value is."""
    floats = ((name, tensor) for name, tensor in tensors if tensor.dtype in _FLOATS)
    return _reduce_each(floats, torch.amax)


def _reduce_each(
    tensors: Iterable[tuple[str, Tensor]], reduce: Callable[[Tensor], Tensor]
) -> dict[str, float]:
    """Read all the results in one host sync."""
    shards = ((name, local_values(tensor)) for name, tensor in tensors)
    pending = {name: reduce(values) for name, values in shards if values is not None}
    results = to_host(*pending.values())
    return {name: result.item() for name, result in zip(pending, results, strict=True)}
