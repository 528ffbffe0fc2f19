"""Undoes what a forward pass does to a model: layers cache, merge and repack their weights."""

import contextlib
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fixkit.common.user_code import UserState, find_user_state

# A module can refer to its trainer and its data set, which are no part of its state.
_MAX_DEPTH = 3
_MAX_ITEMS = 1000
_STATS = ("running_mean", "running_var")
_OBSERVERS = ("ObserverBase", "FakeQuantizeBase", "AffineQuantizedObserverBase")
_UNSET = object()


def cannot_restore(model: nn.Module, *, sharded: bool = False) -> str:
    """Return why ``restoring`` might not undo a forward pass, as a verb phrase. Empty if it can."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return "has lazy parameters"
    for module in model.modules():
        kinds = type(module).__mro__
        if any(kind.__name__ in _OBSERVERS for kind in kinds):
            return "has quantisation observers"
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if is_scripted and "prim::SetAttr" in str(getattr(module, "inlined_graph", "")):
            return "has a scripted module that sets its own attributes"
        is_quantised = any(kind.__module__.startswith("bitsandbytes") for kind in kinds)
        if sharded and is_quantised and any(p.device.type == "cpu" for p in module.parameters()):
            return "is sharded, and has quantised layers that may be repacked on a CPU"
    state = find_user_state(model)
    if state.problem:
        return f"has a layer or hook whose effects cannot be undone (it uses {state.problem})"
    if sharded and state.runs_user_code:
        return "is sharded, and has a layer or hook whose effects are not known"
    return ""


@contextlib.contextmanager
def restoring(model: nn.Module, *, sharded: bool = False) -> Iterator[None]:
    """Leave the model's attributes, the objects in them and its tensors' values as they were.

    So too the globals, class attributes and closures that the user's layers and hooks name. Nothing
    is copied but the storage that the block writes to. Ask ``cannot_restore`` first.

    Args:
        model: The model that the block runs.
        sharded: Whether FSDP or ZeRO-3 swaps the parameters as the model runs. Their own records
            must not be rolled back, so only the modules' attributes and tensors' values are.
    """
    modules = [m for m in model.modules() if not (sharded and "_fsdp_wrapped_module" in m._modules)]
    tensors = [*model.parameters(), *model.buffers()]
    held: list[Any]
    outside = UserState() if sharded else find_user_state(model)
    if sharded:
        held = [part for module in modules for part in (module, module._buffers, module._modules)]
    else:
        reached = [*_reachable([*modules, *tensors]), *outside.objects]
        held = list({id(item): item for item in reached}.values())
        tensors = [item for item in held if isinstance(item, Tensor)]
    with contextlib.ExitStack() as undo:
        for module in model.modules():  # A scripted one keeps its mode outside its attributes.
            undo.callback(setattr, module, "training", module.training)
        for cell in outside.cells:
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        for holder, name in outside.attributes:
            undo.callback(_reset_name, holder, name, _lookup(holder, name))
        for item in held:
            if isinstance(item, dict | list | set | deque):
                undo.callback(_refill, item, _contents(item))
            if _has_attributes(item):
                undo.callback(_refill, vars(item), _contents(vars(item)))
            if isinstance(item, torch.Generator):
                undo.callback(item.set_state, item.get_state())
            if isinstance(item, Tensor) and _owns_storage(item) and item.is_leaf:
                undo.callback(_reset_data, item, item.data, item.requires_grad)
        with _eager(), _CopyOnWrite(tensors, undo.callback):
            yield


def _lookup(holder: type | dict[str, Any], name: str) -> Any:
    return (holder if isinstance(holder, dict) else vars(holder)).get(name, _UNSET)


def _reset_name(holder: type | dict[str, Any], name: str, value: Any) -> None:
    if _lookup(holder, name) is value:
        return
    if isinstance(holder, dict):
        holder[name] = value
        if value is _UNSET:
            del holder[name]
    elif value is _UNSET:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _owns_storage(tensor: Tensor) -> bool:
    """False for a lazy tensor, and for a subclass that computes its values or wraps others."""
    if nn.parameter.is_lazy(tensor):
        return False
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not is_wrapper and tensor.layout == torch.strided


def _reset_data(tensor: Tensor, data: Tensor, requires_grad: bool) -> None:
    if tensor.is_inference():
        return
    tensor.requires_grad_(False)  # An integer tensor cannot require a gradient.
    tensor.data = data
    tensor.requires_grad_(requires_grad)


def _reachable(roots: list[Any]) -> Iterator[Any]:
    seen = {id(root): root for root in roots}
    queue = deque((root, 0) for root in seen.values())
    while queue:
        item, depth = queue.popleft()
        yield item
        inner = list(vars(item).values()) if _has_attributes(item) else []
        if isinstance(item, dict | list | tuple) and len(item) <= _MAX_ITEMS:
            inner += dict.values(item) if isinstance(item, dict) else item
        for other in inner if depth < _MAX_DEPTH else ():
            if id(other) not in seen and type(other) not in weakref.ProxyTypes:
                seen[id(other)] = other
                queue.append((other, depth + 1))


def _has_attributes(item: object) -> bool:
    return bool(type(item).__dictoffset__) and not isinstance(item, type | ModuleType)


def _contents(container: Any) -> list[Any]:
    """Return the items in order, with each key of a dict before its value."""
    if isinstance(container, dict):
        return [part for pair in list(container.items()) for part in pair]
    return list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(before[::2], before[1::2], strict=True):
            container[key] = value
    elif isinstance(container, list | deque):
        container.extend(before)
    else:
        container.update(before)


def _eager() -> Any:
    """Keep ``torch.compile`` from specializing on the block's inputs, or giving up on its code."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # torch 2.6
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


class _CopyOnWrite(TorchDispatchMode):
    """Copies a storage of ``tensors`` before the first write to it, and registers the way back."""

    supports_higher_order_operators = True  # FlexAttention is one.

    def __init__(self, tensors: list[Tensor], on_exit: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):  # As in torch 2.7.
            for op in torch._ops._higher_order_ops.values():
                with contextlib.suppress(AssertionError, RuntimeError):  # It has the rule already.
                    op.py_impl(_CopyOnWrite)(functools.partial(_pass_through, op))
        storages = (storage for tensor in tensors for storage in _storages(tensor))
        self._unwritten = {storage._cdata: storage for storage in storages if storage.nbytes()}
        self._on_exit = on_exit

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = op._schema.arguments if hasattr(op, "_schema") else ()
        for place, argument in enumerate(arguments):
            # Batch norm writes its statistics, but its schema does not say so.
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in _STATS:
                self._copy(args[place] if place < len(args) else kwargs.get(argument.name))
        return op(*args, **kwargs)

    def _copy(self, written: Any) -> None:
        for tensor in tree_leaves(written):
            for storage in _storages(tensor) if isinstance(tensor, Tensor) else ():
                if self._unwritten.pop(storage._cdata, None) is not None:
                    self._on_exit(_write_back, storage, storage.clone())


def _pass_through(op: Any, mode: TorchDispatchMode, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _storages(tensor: Tensor) -> Iterator[torch.UntypedStorage]:
    if hasattr(tensor, "__tensor_flatten__"):  # A DTensor, or one of torchao's.
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _storages(inner)
    elif _owns_storage(tensor):
        yield tensor.untyped_storage()


def _write_back(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() == saved.nbytes():  # FSDP frees what it has gathered.
        storage.copy_(saved)
