"""``DeferredLogits``, the tensor subclass that a head returns.

It differs from an ordinary tensor in some rare ways, besides those in docs/loss.md:

- Threads may share a head, but only one at a time may compute losses from the logits of one call.
- A hook put directly on ``logits.grad_fn`` gets None from a chunked loss. ``register_hook`` works.
- A logit equals the entry that ``topk``, ``max`` or ``gather`` picked only if the BLAS rounds every
  token alike in matmuls of one shape. A ``log_softmax`` that takes a gradient may differ in the
  last bit from the entry gathered from it.
- While it shares the weight's memory, the weight's storage cannot be resized.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fixkit.fixes.loss.deferred import record
from fixkit.fixes.loss.deferred.deepspeed import changes_gradient, is_engine_hook
from fixkit.fixes.loss.deferred.losses import LOSSES
from fixkit.fixes.loss.deferred.placeholder import (
    NO_DATA,
    Placeholder,
    materialize,
    materialize_storage,
    values_to_read,
)
from fixkit.fixes.loss.deferred.reductions import REDUCTIONS
from fixkit.fixes.loss.deferred.reporting import current_call
from fixkit.fixes.loss.deferred.storage import LazyStorage, checkpoint_region, with_fallback
from fixkit.fixes.loss.torch_utils import move_all, uncompiled

aten = torch.ops.aten

_CHUNKED = {**REDUCTIONS, **LOSSES}
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}

_METADATA = {"size", "dim", "stride", "numel", "is_floating_point", "is_contiguous", "__len__"}

# Methods that reach for the memory without going through the dispatcher.
_COPY_OUT = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_SHARE_MEMORY = {
    *("numpy", "__array__", "__dlpack__", "data_ptr", "const_data_ptr", "untyped_storage"),
    *("storage", "_typed_storage", "is_shared", "share_memory_", "apply_", "map_"),
}
_ONLY_NEED_DTYPE = {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty}
# The views that ``Tensor(logits)`` and ``to_dlpack`` take from C++, to get at the memory.
_VIEWS_FOR_MEMORY = {aten.alias.default, aten.as_strided.default}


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
            if name == "__get__" and func.__self__ is Tensor.data and args[0].is_inference():
                return args[0].detach()  # The same thing, which older torch can do for a subclass.
            if name == "__get__" and func.__self__ is not Tensor.__cuda_array_interface__:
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
            storages = {tensor.lazy_storage for tensor in _placeholders(args, kwargs)}
            for storage in storages:
                storage.read_blocks()
            result = _dispatch(op, args, kwargs or {})
            if op._schema.is_mutable or op.namespace != "aten":
                for storage in storages:
                    storage.write_blocks()
            return result

    def as_subclass(self, cls: Any) -> Any:
        """``Tensor.as_subclass`` does not go through ``__torch_function__``."""
        with torch._C.DisableTorchFunctionSubclass():
            return materialize(self, "as_subclass").as_subclass(cls)


def _placeholders(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Placeholder]:
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Placeholder)]


def _call(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name in _METADATA:
        return func(*args, **kwargs)
    tensors, region = _placeholders(args, kwargs), checkpoint_region()
    for tensor in tensors:
        tensor.lazy_storage.read_blocks()
        if region is not None and tensor.lazy_storage.region is not region:
            materialize_storage(tensor, name)

    def in_full() -> Any:
        for tensor in tensors:
            materialize_storage(tensor, name)
        return func(*args, **kwargs)

    if (handler := _CHUNKED.get(func)) is not None:
        named = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
        if any(t.lazy_storage.node for t in tensors) and _accepts(handler, args, named):
            storage = tensors[0].lazy_storage
            run = functools.partial(_run_beside_head, handler, storage, args, named)
            result = with_fallback(storage.reporter, run, in_full)
            if result is not NotImplemented:
                return result
    elif name == "register_hook" and is_engine_hook(args[-1]):
        _observe_grad(args[0], functools.partial(changes_gradient, args[-1]))
    elif name == "retain_grad" or (name == "register_hook" and not _ignores_gradient(args[-1])):
        _observe_grad(args[0])
        if args[0].requires_grad:  # No later loss on them could be backpropagated in chunks.
            materialize_storage(args[0], name)
    elif name in _COPY_OUT | _SHARE_MEMORY and isinstance(args[0], Placeholder):
        fetch = values_to_read if name in _COPY_OUT else materialize_storage
        values = fetch(args[0], name).detach().requires_grad_(args[0].requires_grad)
        rest = tree_map_only(Placeholder, lambda t: materialize(t, name), tuple(args[1:]))
        result = getattr(values, name)(*rest, **kwargs)
        if name in _SHARE_MEMORY:
            args[0].lazy_storage.write_blocks()
        return args[0] if result is values else result
    elif name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], Placeholder):
        return _set_data(*args)
    elif name == "__setitem__" and isinstance(args[0], Placeholder):
        materialize_storage(args[0], name)
    try:
        result = func(*args, **kwargs)
    except RuntimeError as error:
        if NO_DATA not in str(error):
            raise
        return in_full()
    if type(result) is Tensor and result.layout == torch.strided and torch.is_grad_enabled():
        for block in (block for tensor in tensors for block in tensor.lazy_storage.blocks):
            block.refuse_gradients(result)
    return result


def _run_beside_head(
    handler: Any, storage: LazyStorage, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Reduce logits that were moved on their head's device, and move the result instead."""
    device, head_device = storage.device, storage.head_device
    if device == head_device:
        return handler(*args, **kwargs)
    args, kwargs = move_all((tuple(args), kwargs), device, head_device)
    return move_all(handler(*args, **kwargs), head_device, device)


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

    def in_full() -> Any:
        return _run_materialized(op, args, kwargs)

    # The name is None in autograd's formulas, where gradients are not deferred, and in other C++.
    from_python = current_call.name is not None
    if op.is_view or op is aten._unsafe_view.default:
        recorders = [record.record_view] if from_python or op not in _VIEWS_FOR_MEMORY else []
    else:
        recorders = [record.record_token_wise, record.record_token_indexing]
        recorders = [*recorders, record.record_concatenation] if from_python else []
    reporter = _placeholders(args, kwargs)[0].lazy_storage.reporter
    for recorder in recorders:
        result = with_fallback(reporter, functools.partial(recorder, op, args, kwargs), in_full)
        if result is not NotImplemented:
            return result
    return in_full()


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
    """``squeeze_`` and its like change only shape and strides; ``set_`` needs real memory."""
    tensor, name = args[0], op.overloadpacket.__name__
    if op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        for placeholder in _placeholders(args, kwargs):
            materialize_storage(placeholder, name)
        with torch._C._DisableTorchDispatch():
            op(*args, **kwargs)
        if isinstance(tensor, Placeholder):
            _follow_own_memory(tensor)
        return tensor
    like = op(tensor.as_meta(), *args[1:], **kwargs)
    with torch.inference_mode(tensor.is_inference()):
        moved = tensor.make(tensor.lazy_storage, like, grad_is_recorded=False)
    with torch._C._DisableTorchDispatch():
        tensor.data = moved
    tensor.has_data = moved.has_data
    tensor.lazy_storage.writes += 1
    return tensor


def _set_data(tensor: Placeholder, data: Tensor) -> None:
    if isinstance(data, Placeholder):
        materialize_storage(data, "assigning to .data")
    with torch._C._DisableTorchDispatch():
        tensor.data = data
    _follow_own_memory(tensor)


def _follow_own_memory(tensor: Placeholder) -> None:
    """Part ``tensor`` from its aliases, now that it has been pointed at other memory."""
    old = tensor.lazy_storage
    with torch.inference_mode(False):
        value = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        value.set_(tensor.untyped_storage())
    width = max(len(value), 1)
    tensor.lazy_storage = LazyStorage(
        None, 1, width, value.dtype, value.device, old.chunk_size, old.reporter, value=value
    )
    tensor.has_data = True


def _observe_grad(tensor: Placeholder, wants_it: Callable[[], bool] = lambda: True) -> None:
    for node in (tensor.lazy_storage.node, tensor.lazy_storage.former_node(), tensor.cloned_from):
        if node is not None:
            node.observers.append(wants_it)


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
