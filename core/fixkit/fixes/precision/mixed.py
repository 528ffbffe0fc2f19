"""A torch function mode under which fp16 and fp32 tensors can meet in any operation.

Most operations promote by themselves. The ones that refuse mixed dtypes are listed here, and their
operands are cast, differentiably, only when the dtypes do differ. Working on operations and not on
modules also covers a module that reads another's weight, or whose weight and bias differ.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_PRODUCTS = frozenset(
    """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot inner addmm addbmm baddbmm addmv
    einsum tensordot linalg_matmul linalg_multi_dot grouped_mm _grouped_mm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
    multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell
    """.split()  # noqa: SIM905
)
_WIDE = frozenset(
    """
    layer_norm group_norm rms_norm prelu lerp cdist grid_sample cross_entropy nll_loss mse_loss
    smooth_l1_loss huber_loss binary_cross_entropy index_add index_copy index_put scatter
    scatter_add scatter_reduce masked_scatter
    """.split()  # noqa: SIM905
)
# These write into a tensor, which a cast would replace with a copy. The value is its position.
_WRITERS = {
    **dict.fromkeys(
        """
        __setitem__ index_add_ index_copy_ index_put_ scatter_ scatter_add_ scatter_reduce_
        masked_scatter_ lerp_ addmm_ baddbmm_
        """.split(),  # noqa: SIM905
        0,
    ),
    "batch_norm": 1,
    "instance_norm": 1,
}
_STRICT = _PRODUCTS | _WIDE | frozenset(_WRITERS)


class MixedDtypes(TorchFunctionMode):
    """Casts the operands of an operation that refuses mixed dtypes.

    Attributes:
        owner: The module whose call entered the mode.
    """

    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _STRICT and (dtype := _common_dtype(name, args, kwargs)) is not None:
            args, kwargs = cast((args, kwargs), _FLOATS, dtype)
        return func(*args, **kwargs)


def cast(value: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    """Cast the tensors of a ``sources`` dtype, also in plain lists, tuples and dicts.

    A container with nothing to cast is returned itself, as its owner may expect it to be filled.
    """
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in sources else value
    if not any(tensor.dtype in sources and tensor.dtype != dtype for tensor in _tensors(value)):
        return value
    if type(value) is dict:
        return {key: cast(item, sources, dtype) for key, item in value.items()}
    return type(value)([cast(item, sources, dtype) for item in value])


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast is using on this device, if it is on."""
    if hasattr(torch, "get_autocast_dtype"):
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            return torch.get_autocast_dtype(device.type)
    elif device.type == "cpu" and torch.is_autocast_cpu_enabled():  # torch 2.3
        return torch.get_autocast_cpu_dtype()
    elif device.type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None


def _common_dtype(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """Return the dtype that all operands should have, or None to leave them."""
    operands = [tensor for tensor in _tensors((args, kwargs)) if tensor.dtype in _FLOATS]
    if "out_dtype" in kwargs or all(tensor.dtype == operands[0].dtype for tensor in operands):
        return None
    position = _WRITERS.get(name, len(args))
    written = args[position] if position < len(args) else kwargs.get("running_mean")
    written = kwargs.get("out", written)
    if isinstance(written, torch.Tensor):
        return written.dtype if written.dtype in _FLOATS else None
    if name not in _PRODUCTS:
        return torch.float32
    if (dtype := autocast_dtype(operands[0].device)) is not None:
        return dtype
    # An fp32 copy of a frozen matrix would be kept for the backward pass, so the matrix decides.
    matrices = [tensor for tensor in operands if _is_narrow_matrix(tensor)]
    return matrices[0].dtype if matrices else torch.float32


def _is_narrow_matrix(tensor: torch.Tensor) -> bool:
    # Not told by requires_grad, which differs between a checkpointed pass and its repeat.
    source = tensor if tensor._base is None else tensor._base
    return tensor.dtype != torch.float32 and source.ndim > 1 and isinstance(source, nn.Parameter)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _tensors(item)
