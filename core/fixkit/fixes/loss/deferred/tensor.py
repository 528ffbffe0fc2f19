"""The tensor that a head returns in place of its logits."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fixkit.errors import FixkitError
from fixkit.fixes.loss.deferred import record
from fixkit.fixes.loss.deferred.losses import LOSSES
from fixkit.fixes.loss.deferred.placeholder import Placeholder, Storage
from fixkit.fixes.loss.deferred.reductions import REDUCTIONS
from fixkit.fixes.loss.deferred.regions import checkpoint_region
from fixkit.fixes.loss.deferred.values import real, shared_values, values_to_read
from fixkit.fixes.loss.deferred.witness import current_call
from fixkit.fixes.loss.functional import uncompiled

aten = torch.ops.aten

_CHUNKED = {**REDUCTIONS, **LOSSES}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}

# Methods that reach for the memory without going through the dispatcher.
_COPY_OUT = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_SHARE_MEMORY = {
    *("numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage"),
    *("storage", "_typed_storage", "is_shared", "share_memory_", "apply_", "map_"),
}
_ONLY_NEED_DTYPE = {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty}


class DeferredLogits(Placeholder):
    """Logits that are computed when, and as far as, something needs them."""

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "an operation")
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            return _differentiate(func, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name == "__get__":
                return func(*args, **kwargs)
            outer, current_call.name = current_call.name, name
            try:
                return _call(func, name, args, kwargs)
            finally:
                current_call.name = outer

    @classmethod
    @uncompiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(op, args, kwargs or {})


def _call(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (region := checkpoint_region()) is not None:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Placeholder) and tensor.cell.region is not region:
                shared_values(tensor, name)
    if (handler := _CHUNKED.get(func)) is not None:
        named = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
        if _accepts(handler, args, named):
            result = handler(*args, **named)
            if result is not NotImplemented:
                return result
    elif name == "retain_grad" or (name == "register_hook" and not _is_signal(args[-1])):
        _watch(args[0])
    elif name in _COPY_OUT | _SHARE_MEMORY and isinstance(args[0], Placeholder):
        fetch = values_to_read if name in _COPY_OUT else shared_values
        values = fetch(args[0], name).detach().requires_grad_(args[0].requires_grad)
        result = getattr(values, name)(*args[1:], **kwargs)
        return args[0] if result is values else result
    elif name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], Placeholder):
        return _set_data(*args)
    return func(*args, **kwargs)


def _differentiate(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Start a backward pass with no placeholder among the arguments.

    It then runs with subclasses enabled, as a checkpoint's second forward pass needs.
    """

    def edge(tensor: Placeholder) -> Any:
        _watch(tensor)
        if func is not torch.autograd.grad:
            tensor.retain_grad()
        return torch.autograd.graph.get_gradient_edge(tensor)

    args, kwargs = list(args), dict(kwargs)
    if func is torch.autograd.grad:
        args[1] = tree_map_only(Placeholder, edge, args[1])
    elif (inputs := kwargs.get("inputs")) is not None:
        kwargs["inputs"] = tree_map_only(Placeholder, edge, tree_leaves(inputs))
    with torch.enable_grad():
        args, kwargs = tree_map_only(Placeholder, lambda t: real(t, "backward"), (args, kwargs))
    return func(*args, **kwargs)


def _dispatch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Under inference mode, composite operations arrive whole.
    if op.namespace == "aten" and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in op.tags:
        return _restride(op, args, kwargs)
    if op.overloadpacket in _ONLY_NEED_DTYPE:
        stand_in = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return op(stand_in, *args[1:], **kwargs)

    recorders: list[Callable[..., Any]] = []
    if op.is_view or op is aten._unsafe_view.default:
        recorders = [record.record_view]
    elif current_call.name is not None:  # Not so in autograd's own formulas: gradients stay real.
        recorders = [record.record_row_wise, record.record_row_choice]
    for recorder in recorders:
        if (result := recorder(op, args, kwargs)) is not NotImplemented:
            return result
    return _run_on_values(op, args, kwargs)


def _run_on_values(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Collectives and custom operations may write to an argument without declaring it.
    only_reads = op.namespace == "aten" and not op.is_view and not op._schema.is_mutable
    fetch = values_to_read if only_reads else shared_values
    owners: dict[int, Tensor] = {}

    def unwrap(tensor: Placeholder) -> Tensor:
        values = fetch(tensor, op.overloadpacket.__name__)
        owners[id(values)] = tensor
        return values

    real_args, real_kwargs = tree_map_only(Placeholder, unwrap, (tuple(args), dict(kwargs)))
    result = op(*real_args, **real_kwargs)
    if not op._schema.is_mutable:
        return result
    return tree_map_only(Tensor, lambda t: owners.get(id(t), t), result)


def _restride(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """``squeeze_`` and its like change only what the placeholder itself holds."""
    if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        raise _cannot_replace_storage(op.overloadpacket.__name__)
    with torch._C._DisableTorchDispatch():
        op(*args, **kwargs)
    args[0].cell.writes += 1
    return args[0]


def _set_data(tensor: Placeholder, data: Tensor) -> None:
    if (data.shape, data.dtype, data.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise _cannot_replace_storage("Assigning another shape or dtype to .data")
    old = tensor.cell
    storage = torch.empty(old.count * old.width, dtype=data.dtype, device=data.device)
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(data.detach())
    tensor.cell = Storage(None, old.count, old.width, old.chunk, old.witness, value=storage)


def _cannot_replace_storage(operation: str) -> FixkitError:
    return FixkitError(
        f"{operation} would replace the storage of deferred logits, which have none. Use the form "
        "that returns a new tensor, or turn the fix off with `loss: false`."
    )


def _watch(tensor: Placeholder) -> None:
    for node in (tensor.cell.node, tensor.cell.former(), tensor.twin):
        if node is not None:
            node.watched = True


def _is_signal(hook: Any) -> bool:
    """FSDP and Fabric hook outputs to learn when backward starts, and never read the gradient."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    homes = ("torch.distributed.", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
    return str(getattr(function, "__module__", "")).startswith(homes)


def _accepts(handler: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(handler).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


_signature = functools.cache(inspect.signature)
