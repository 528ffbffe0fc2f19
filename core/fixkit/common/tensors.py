"""What kind of tensor this is, and which part of it this rank holds."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn


def is_dtensor(tensor: Tensor) -> bool:
    """Whether ``tensor`` is a DTensor, without the second that it takes to import them."""
    return hasattr(tensor, "placements") and hasattr(tensor, "_local_tensor")


def is_zero3(tensor: Tensor) -> bool:
    """Whether DeepSpeed ZeRO-3 has partitioned this parameter."""
    return hasattr(tensor, "ds_id")


def is_fsdp1_flat(tensor: Tensor) -> bool:
    """Whether this is FSDP1's flat parameter, or a view of one."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")


def is_sharded(tensor: Tensor) -> bool:
    """Whether FSDP, tensor parallelism or ZeRO-3 manages this tensor."""
    return is_dtensor(tensor) or is_zero3(tensor) or is_fsdp1_flat(tensor)


def is_bnb_quantized(tensor: Tensor) -> bool:
    """Whether bitsandbytes packs this parameter. Its dtype can be a float's all the same."""
    return hasattr(tensor, "quant_state") or hasattr(tensor, "has_fp16_weights")


def is_dense(tensor: Tensor) -> bool:
    """Whether this is a strided tensor or parameter of torch's own class, on any device."""
    return (
        (type(tensor) in (Tensor, nn.Parameter) or hasattr(type(tensor), "_fixkit_is_dense"))
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether ``tensor`` is dense and unsharded, so that its shape and values are the real ones."""
    return is_dense(tensor) and not is_sharded(tensor)


def view_key(tensor: Tensor) -> Hashable:
    """Return a value that is equal for two tensors if they are the same view of the same memory."""
    if tensor.is_meta or not is_plain(tensor) or tensor.numel() == 0:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor or a ZeRO-3 parameter, or else the tensor itself."""
    partition: Tensor | None = getattr(tensor, "ds_tensor", None)
    return getattr(tensor, "_local_tensor", tensor) if partition is None else partition


def full_numel(tensor: Tensor) -> int:
    """Return the number of elements over all ranks. ZeRO-3 leaves its parameters empty."""
    return getattr(tensor, "ds_numel", None) or tensor.numel()
