"""Keeps a model running after some or all of its 16-bit parameters have become fp32.

A model that is wholly fp32 only needs its inputs cast. One with both dtypes runs under a torch
function mode. Most operations promote by themselves; those that refuse mixed dtypes are listed
here, and their operands are cast, differentiably, only when the dtypes do differ. Working on
operations also covers a module that reads another's weight, or whose weight and bias differ.

The hooks go on every module, because any can be the outermost one: ``generate`` calls an encoder on
its own, adapters call ``forward`` directly, and activation checkpointing recomputes single blocks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, overrides
from torch.utils._pytree import tree_leaves

from fixkit.common.hooks import TransientHook, remove_hooks
from fixkit.common.tensors import is_bnb_quantized

HALF_DTYPES = (torch.float16, torch.bfloat16)

_FLOATS = (*HALF_DTYPES, torch.float32)
_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_PACKED_DTYPES = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)

_MATMUL_OPS = frozenset(
    """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot inner addmm addbmm baddbmm addmv
    einsum tensordot linalg_matmul linalg_multi_dot grouped_mm _grouped_mm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention
    multi_head_attention_forward lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell
    """.split()  # noqa: SIM905
)
_FP32_OPS = frozenset(
    """
    layer_norm group_norm rms_norm prelu lerp cdist grid_sample cross_entropy nll_loss mse_loss
    smooth_l1_loss huber_loss binary_cross_entropy index_add index_copy index_put scatter
    scatter_add scatter_reduce masked_scatter
    """.split()  # noqa: SIM905
)
# These write into a tensor, which a cast would replace with a copy. The value is that
# tensor's position among the arguments.
_IN_PLACE_OPS = {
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
_SAME_DTYPE_OPS = _MATMUL_OPS | _FP32_OPS | frozenset(_IN_PLACE_OPS)

_Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def install_cast_hooks(model: nn.Module) -> None:
    """Register the hooks that the model's present dtypes need, in place of any earlier ones."""
    mixed = is_mixed(model)
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        remove_hooks(module, _CastHook)
        if not mixed:
            if _first_parameter(module) is not None:
                module.register_forward_pre_hook(_UpcastInputs(), with_kwargs=True, prepend=True)
            continue
        if (hook := _input_cast_hook(module)) is not None:
            module.register_forward_pre_hook(hook, prepend=True)
        module.register_forward_pre_hook(_PushMode(), prepend=True)
        module.register_forward_hook(_PopMode(), always_call=True)


def is_mixed(model: nn.Module) -> bool:
    """Whether any weight of the model is still 16-bit or quantised."""
    has_half = any(parameter.dtype in HALF_DTYPES for parameter in model.parameters())
    return has_half or any(map(is_quantized_layer, model.modules()))


def is_quantized_layer(module: nn.Module) -> bool:
    """Whether the module itself holds a packed weight matrix."""
    return any(
        is_bnb_quantized(tensor) or (tensor.ndim == 2 and tensor.dtype in _PACKED_DTYPES)
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )


def dtype_name(dtype: torch.dtype) -> str:
    """Return the usual short name, such as ``bf16``."""
    return _DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


class _MixedDtypeMode(overrides.TorchFunctionMode):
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
        if name in _SAME_DTYPE_OPS and (dtype := _common_dtype(name, args, kwargs)) is not None:
            args, kwargs = _cast((args, kwargs), _FLOATS, dtype)
        return func(*args, **kwargs)


class _CastHook(TransientHook):
    """Base of the hooks of this fix."""

    needed_to_run = True


class _UpcastInputs(_CastHook):
    """Lets an fp32 module take the 16-bit inputs that it took before."""

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Inputs | None:
        inputs = args, kwargs
        weight = _first_parameter(module)
        if weight is None or weight.dtype != torch.float32 or _autocast_dtype(weight.device):
            return None  # The user has called half() again, or autocast does the work.
        upcast: _Inputs = _cast(inputs, HALF_DTYPES, torch.float32)
        return upcast


class _CastInputsToWeight(_CastHook):
    """Gives a layer its inputs in the dtype of one of its parameters."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        parameter = getattr(module, self.name)
        if parameter.dtype not in _FLOATS or _autocast_dtype(parameter.device):
            return None
        return _cast(args, _FLOATS, parameter.dtype)


class _PushMode(_CastHook):
    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        modes = overrides._get_current_function_mode_stack()
        if not any(isinstance(mode, _MixedDtypeMode) for mode in modes):
            overrides._push_mode(_MixedDtypeMode(module))


class _PopMode(_CastHook):
    # Nested calls are not counted: torch skips this hook on KeyboardInterrupt, and the owner's
    # next call must then pop the mode that was left on the stack.
    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        modes = overrides._get_current_function_mode_stack()
        for index, mode in enumerate(modes):
            if isinstance(mode, _MixedDtypeMode) and mode.owner is module:
                for _ in modes[index:]:
                    overrides._pop_mode()
                for later in modes[index + 1 :]:
                    overrides._push_mode(later)


def _input_cast_hook(module: nn.Module) -> _CastInputsToWeight | None:
    """Return a hook for a layer whose input's dtype matters before the mode sees an operation."""
    if isinstance(module, nn.RNNBase):
        return _CastInputsToWeight("weight_ih_l0")
    if type(module).forward is nn.Linear.forward and "weight" in module._parameters:
        # The loss fix saves the LM head's input, and runs the matmul outside the mode.
        return _CastInputsToWeight("weight")
    return None


def _first_parameter(module: nn.Module) -> Tensor | None:
    # A DataParallel replica holds its parameters under another name.
    own = getattr(module, "_former_parameters", module._parameters)
    for parameter in own.values():
        if isinstance(parameter, Tensor) and parameter.is_floating_point():
            return parameter
    for child in module.children():
        if (parameter := _first_parameter(child)) is not None:
            return parameter
    return None


def _cast(value: Any, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    """Cast the tensors of a ``sources`` dtype, also in plain lists, tuples and dicts.

    Unlike ``tree_map``, it does not copy a container that has nothing to cast: the caller may
    expect the module to fill it.
    """
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in sources else value
    if not any(tensor.dtype in sources and tensor.dtype != dtype for tensor in _tensors(value)):
        return value
    if type(value) is dict:
        return {key: _cast(item, sources, dtype) for key, item in value.items()}
    return type(value)([_cast(item, sources, dtype) for item in value])


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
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
    position = _IN_PLACE_OPS.get(name, len(args))
    written = args[position] if position < len(args) else kwargs.get("running_mean")
    written = kwargs.get("out", written)
    if isinstance(written, Tensor):
        return written.dtype if written.dtype in _FLOATS else None
    if name not in _MATMUL_OPS:
        return torch.float32
    if (dtype := _autocast_dtype(operands[0].device)) is not None:
        return dtype
    # Autograd would save an fp32 copy of a frozen weight matrix, so use the matrix's dtype.
    matrices = [tensor for tensor in operands if _is_half_weight_matrix(tensor)]
    return matrices[0].dtype if matrices else torch.float32


def _is_half_weight_matrix(tensor: Tensor) -> bool:
    # requires_grad is no guide: it differs between a checkpointed pass and its recomputation.
    source = tensor if tensor._base is None else tensor._base
    return tensor.dtype != torch.float32 and source.ndim > 1 and isinstance(source, nn.Parameter)


def _tensors(value: Any) -> list[Tensor]:
    """Return the tensors that ``_cast`` reaches. A cache or a dataclass is not looked into."""
    leaves = tree_leaves(value, lambda node: type(node) not in (list, tuple, dict))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
