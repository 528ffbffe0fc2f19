"""Moves between a sharded tensor and the part of it that this rank holds."""

from typing import Any

from torch import Tensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part, on the same memory."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def is_plain(parameter: Tensor) -> bool:
    """False for quantised and other special tensors, and for a shard that is empty."""
    values = local(parameter).data
    return type(values) is Tensor and values.numel() > 0 and not values.is_meta


def spread_like(part: Tensor, model: Any) -> Tensor:
    """Return ``part`` as this rank's part of a tensor that is sharded as ``model`` is."""
    if local(model) is model:
        return part
    whole: Tensor = type(model).from_local(
        part,
        model.device_mesh,
        model.placements,
        run_check=False,
        shape=model.shape,
        stride=model.stride(),
    )
    return whole.to(part.device)  # from_local moves an offloaded part to the mesh's device.
