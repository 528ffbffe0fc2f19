"""``DeferredLogits``, the tensor subclass that a head returns, and the ``F.linear`` behind it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.linear import matmul_dtype
from fixkit.fixes.loss.deferred import record
from fixkit.fixes.loss.deferred.expression import Logits
from fixkit.fixes.loss.deferred.head import SavedHead, copy_weights_after_backward
from fixkit.fixes.loss.deferred.losses import LOSSES
from fixkit.fixes.loss.deferred.placeholder import (
    LazyStorage,
    Placeholder,
    checkpoint_region,
    materialize,
    materialize_storage,
    values_to_read,
)
from fixkit.fixes.loss.deferred.reductions import REDUCTIONS
from fixkit.fixes.loss.deferred.reporting import HeadReporter, current_call
from fixkit.fixes.loss.torch_utils import at_least_fp32, uncompiled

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
            return _run_backward(func, args, kwargs)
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


def deferred_linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    chunk_size: int,
    reporter: HeadReporter,
    weight_is_freed: bool = False,
) -> Tensor:
    """Stand in for ``F.linear(hidden, weight, bias)``, as of this autocast state and grad mode.

    Args:
        hidden: ``[..., H]``.
        weight: ``[V, H]``.
        bias: ``[V]``.
        chunk_size: Tokens in a chunk.
        reporter: Is told what becomes of the logits.
        weight_is_freed: Whether the weight's memory is freed after this call, as under FSDP.
    """
    shape = (*hidden.shape[:-1], weight.shape[0])
    flat_hidden = hidden.to(matmul_dtype(hidden), copy=True).reshape(-1, hidden.shape[-1])
    saved_head = SavedHead(flat_hidden, weight, bias, chunk_size, reporter)
    if weight_is_freed:
        saved_head.copy_weights({})
    logits, *handles = _DeferredHead.apply(saved_head, shape, flat_hidden, weight, bias)  # type: ignore[no-untyped-call]
    saved_head.differentiable = tuple(
        None if tensor is None else handle
        for tensor, handle in zip(saved_head.differentiable, handles, strict=True)
    )
    reporter.deferred()
    result: Tensor = logits
    return result


class _DeferredHead(torch.autograd.Function):
    """Returns the logits, and a handle with no data for each of hidden, weight and bias.

    Chunked reductions send their gradients to the handles. All outputs share this one autograd
    node, so it runs only after the backward hooks that DDP or FSDP has put on the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        saved_head: SavedHead,
        shape: tuple[int, ...],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Any:
        ctx.is_deferred_head = True  # ``Placeholder.expression`` reads it from ``grad_fn``.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.parameters = [t for t in (weight, bias) if t is not None and t.is_leaf]
        node = Logits(saved_head)
        like = torch.empty(shape, dtype=hidden.dtype, device="meta")
        storage = LazyStorage.of_head(node, saved_head)
        logits = DeferredLogits.make(
            storage, like, hidden.device, grad_is_recorded=node.requires_grad
        )
        handles = [
            None
            if t is None
            else t.new_empty_strided(t.shape, [0] * t.dim(), dtype=at_least_fp32(hidden.dtype))
            for t in saved_head.differentiable
        ]
        return logits, *handles

    @staticmethod
    def backward(ctx: Any, full: Tensor | None, *chunked: Tensor | None) -> Any:
        copy_weights_after_backward(ctx.parameters)
        if full is None:
            return None, None, *chunked
        hidden, weight = ctx.saved_tensors
        full = full.reshape(-1, full.shape[-1])
        wanted = ctx.needs_input_grad[2:]
        direct = (
            full @ weight.to(full.dtype) if wanted[0] else None,
            full.T @ hidden if wanted[1] else None,
            full.sum(0) if wanted[2] else None,
        )
        sums = [
            a if b is None else b if a is None else a + b
            for a, b in zip(direct, chunked, strict=True)
        ]
        return None, None, *sums


def _call(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (region := checkpoint_region()) is not None:
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Placeholder) and tensor.lazy_storage.region is not region:
                materialize_storage(tensor, name)
    if (handler := _CHUNKED.get(func)) is not None:
        named = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
        if _accepts(handler, args, named):
            result = handler(*args, **named)
            if result is not NotImplemented:
                return result
    elif name == "retain_grad" or (name == "register_hook" and not _ignores_gradient(args[-1])):
        _observe_grad(args[0])
    elif name in _COPY_OUT | _SHARE_MEMORY and isinstance(args[0], Placeholder):
        fetch = values_to_read if name in _COPY_OUT else materialize_storage
        values = fetch(args[0], name).detach().requires_grad_(args[0].requires_grad)
        result = getattr(values, name)(*args[1:], **kwargs)
        return args[0] if result is values else result
    elif name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], Placeholder):
        return _set_data(*args)
    return func(*args, **kwargs)


def _run_backward(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Start a backward pass with no placeholder among the arguments.

    It then runs with subclasses enabled, as a checkpoint's second forward pass needs.
    """

    def edge(tensor: Placeholder) -> Any:
        _observe_grad(tensor)
        if func is not torch.autograd.grad:
            tensor.retain_grad()
        return torch.autograd.graph.get_gradient_edge(tensor)

    args, kwargs = list(args), dict(kwargs)
    if func is torch.autograd.grad:
        args[1] = tree_map_only(Placeholder, edge, args[1])
    elif (inputs := kwargs.get("inputs")) is not None:
        kwargs["inputs"] = tree_map_only(Placeholder, edge, tree_leaves(inputs))
    with torch.enable_grad():
        args, kwargs = tree_map_only(
            Placeholder, lambda t: materialize(t, "backward"), (args, kwargs)
        )
    return func(*args, **kwargs)


def _dispatch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Under inference mode, composite operations are not decomposed before they get here.
    if op.namespace == "aten" and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in op.tags:
        return _inplace_view(op, args, kwargs)
    if op.overloadpacket in _ONLY_NEED_DTYPE:
        empty = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        return op(empty, *args[1:], **kwargs)

    recorders: list[Callable[..., Any]] = []
    if op.is_view or op is aten._unsafe_view.default:
        recorders = [record.record_view]
    elif current_call.name is not None:  # None in autograd's formulas: gradients aren't deferred.
        recorders = [record.record_token_wise, record.record_token_indexing]
    for recorder in recorders:
        if (result := recorder(op, args, kwargs)) is not NotImplemented:
            return result
    return _run_materialized(op, args, kwargs)


def _run_materialized(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    # Collectives and custom operations may write to an argument without declaring it.
    only_reads = op.namespace == "aten" and not op.is_view and not op._schema.is_mutable
    fetch = values_to_read if only_reads else materialize_storage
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


def _inplace_view(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """``squeeze_`` and its like change only the placeholder's shape and strides."""
    if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        raise _cannot_replace_storage(op.overloadpacket.__name__)
    with torch._C._DisableTorchDispatch():
        op(*args, **kwargs)
    args[0].lazy_storage.writes += 1
    return args[0]


def _set_data(tensor: Placeholder, data: Tensor) -> None:
    if (data.shape, data.dtype, data.device) != (tensor.shape, tensor.dtype, tensor.device):
        raise _cannot_replace_storage("Assigning another shape or dtype to .data")
    old = tensor.lazy_storage
    storage = torch.empty(old.num_tokens * old.width, dtype=data.dtype, device=data.device)
    storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(data.detach())
    tensor.lazy_storage = LazyStorage(
        None, old.num_tokens, old.width, old.chunk_size, old.reporter, value=storage
    )


def _cannot_replace_storage(operation: str) -> FixkitError:
    return FixkitError(
        f"{operation} would replace the storage of deferred logits, which have none. Use the form "
        "that returns a new tensor, or turn the fix off with `loss: false`."
    )


def _observe_grad(tensor: Placeholder) -> None:
    for node in (tensor.lazy_storage.node, tensor.lazy_storage.former_node(), tensor.cloned_from):
        if node is not None:
            node.grad_is_observed = True


def _ignores_gradient(hook: Any) -> bool:
    """FSDP and Fabric hook outputs to learn when backward starts, and never read the gradient."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    packages = ("torch.distributed.", "lightning.fabric.wrappers", "lightning_fabric.wrappers")
    return str(getattr(function, "__module__", "")).startswith(packages)


def _accepts(handler: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(handler).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


_signature = functools.cache(inspect.signature)
