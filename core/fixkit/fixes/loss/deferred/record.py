"""Records the ATen operations that keep the vocabulary axis, without computing them.

Each function returns ``NotImplemented`` for an operation that it cannot record.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fixkit.fixes.loss.deferred.expression import (
    Call,
    Concatenate,
    Node,
    Operand,
    SelectTokens,
    detached,
)
from fixkit.fixes.loss.deferred.placeholder import Placeholder, is_small, materialize_storage
from fixkit.fixes.loss.deferred.small_views import tokens_under
from fixkit.fixes.loss.deferred.storage import LazyStorage
from fixkit.fixes.loss.torch_utils import has_dense_data, move_all

aten = torch.ops.aten

_CONSTANTS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_ELEMENT_WISE = _CONSTANTS | {
    *(aten._to_copy, aten.clone, aten.where, aten.masked_fill, aten.masked_fill_),
    *(aten.fill_, aten.zero_),
}
_SCATTERS = {aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_}
_ALONG_AN_AXIS = _SCATTERS | {aten._softmax, aten._log_softmax}
_INDEXING = {aten.index.Tensor, aten.index_select.default, aten.masked_select.default}
_MAX_DEPTH = 100  # An expression is evaluated by recursion.
_MAX_WEIGHT_VERSIONS = 2  # Of one head in one expression: a student and its earlier self.
_MAX_COPIES = 2.5  # ``F.kl_div`` with a teacher that is not deferred takes two, and then a mask.
_MAX_BLOCKS = 64  # Each takes a pass over the weight.


def record_view(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Any view is the same storage with other strides. A small one is an ordinary tensor."""
    base = args[0]
    if not isinstance(base, Placeholder):
        return NotImplemented
    if op is aten.view.dtype or any(isinstance(arg, Tensor) for arg in args[1:]):
        return NotImplemented
    views = op(base.as_meta(), *args[1:], **kwargs)
    grad_is_recorded = op is not aten.detach.default and _has_recorded_grad(base)

    def wrap(view: Tensor) -> Tensor:
        # ``nn.Parameter`` needs ``detach`` to keep the class.
        if op is not aten.detach.default:
            real = _real_view(base, view, is_alone=view is views)
            if real is not None:
                return real
        with torch.inference_mode(base.is_inference()):
            made = base.make(base.lazy_storage, view, grad_is_recorded=grad_is_recorded)
        if op is aten.detach.default:
            with torch.enable_grad():
                made.was_recorded = _has_recorded_grad(base)
        return made

    return tree_map_only(Tensor, wrap, views)


def _real_view(base: Placeholder, view: Tensor, *, is_alone: bool) -> Tensor | None:
    """Return the meta tensor ``view`` with real memory, if it has some or should get some."""
    storage = base.lazy_storage
    if view.numel() > 0:
        tokens = tokens_under(view, storage.width)
        is_wanted = view.numel() < base.numel() and _should_be_real(base, view, tokens)
        # Autograd would replay a write to a block's view at the wrong place of the gradient.
        allows_block = not torch.is_grad_enabled() or (
            storage.value is None and not base.requires_grad
        )
        holder = next((block for block in storage.blocks if block.contains(tokens)), None)
        if holder is not None and is_wanted and allows_block:
            return holder.view(view)
        if is_wanted and is_alone:  # ``unbind`` and ``split`` make small views of all tokens.
            storage.drop_unused_blocks()
            if allows_block and _has_room(storage, tokens):
                return storage.add_block(tokens).view(view)
            if len(tokens) == 1:
                storage.materialize("a view of one token")
                storage.write_blocks()
        if any(block.overlaps(tokens) for block in storage.blocks):
            return None  # It lies in two memories, so every operation on it must come here.
    if storage.value is None:
        return None
    return storage.value.as_strided(view.shape, view.stride(), view.storage_offset())


def _should_be_real(base: Placeholder, view: Tensor, tokens: range) -> bool:
    node = base.lazy_storage.node
    is_detached = not base.requires_grad and node is not None and node.requires_grad
    if is_detached or not torch.is_grad_enabled():
        return len(tokens) <= base.lazy_storage.chunk_size
    # A loss may follow. ``logits[:, -1]`` stays deferred, so that it can be chunked.
    return len(tokens) == 1 and (view.dim() <= 1 or view.numel() == 1)


def _has_room(storage: LazyStorage, tokens: range) -> bool:
    if storage.value is not None or storage.blocks_made >= _MAX_BLOCKS:
        return False
    if any(block.overlaps(tokens) for block in storage.blocks):
        return False
    held = sum(len(block.tokens) for block in storage.blocks)
    return len(tokens) == 1 or held + len(tokens) <= storage.chunk_size


def record_token_indexing(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Indexing that picks tokens, each with all its logits."""
    base = args[0]
    if not isinstance(base, Placeholder) or base.vocabulary_axis() != base.dim() - 1:
        return NotImplemented
    axis, width = base.dim() - 1, base.shape[-1]
    positions = base.token_positions(axis)
    if positions.device != base.device and op in _INDEXING:
        args = [base, *move_all(args[1:], base.device, positions.device)]
    if op is aten.index.Tensor:
        used = sum(i.dim() if _is_mask(i) else 1 for i in args[1])
        if used > axis or any(isinstance(i, Placeholder) for i in args[1]):
            return NotImplemented
        selected = op(positions, args[1])
        shape = [*selected.shape[:-1], width]
    elif op is aten.index_select.default and args[1] % base.dim() != axis:
        selected = op(positions, *args[1:])
        shape = [*selected.shape[:-1], width]
    elif op is aten.masked_select.default and has_dense_data(args[1]):
        mask = _unexpanded(args[1])
        if mask.dim() != base.dim() or mask.shape[-1] != 1:
            return NotImplemented
        selected = op(positions, mask)
        shape = [len(selected) * width]
    else:
        return NotImplemented
    node = base.matrix(axis, selected)
    if node is None:
        return NotImplemented
    if selected.numel() == 0:
        return torch.empty(shape, dtype=base.dtype, device=base.device)
    like = torch.empty(shape, dtype=base.dtype, device="meta")
    storage = base.lazy_storage.derived(node, like, width)
    made = base.make(storage, like, grad_is_recorded=node.requires_grad)
    # A few tokens kept for logging must not keep a copy of the weight alive.
    if storage.num_tokens <= storage.chunk_size and not node.requires_grad:
        return materialize_storage(made, op.__name__)
    return made


def record_concatenation(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """``cat`` and ``stack`` of deferred logits, along any axis but the vocabulary."""
    if op not in (aten.cat.default, aten.stack.default):
        return NotImplemented
    parts, dim = args[0], args[1] if len(args) > 1 else 0
    if not all(isinstance(t, Placeholder) and t.vocabulary_axis() == t.dim() - 1 for t in parts):
        return NotImplemented
    kinds = {(t.dtype, t.device, t.lazy_storage.head_device) for t in parts}
    if len(kinds) > 1 or all(map(is_small, parts)):
        return NotImplemented
    like = op([t.as_meta() for t in parts], dim)
    if dim % like.dim() == like.dim() - 1 or not like.is_contiguous():
        return NotImplemented

    sizes: dict[Node, int] = {}  # Slices of the same logits share an entry.
    positions = []
    for part in parts:
        own = part.token_positions(part.dim() - 1)
        if part.shape[-1] == part.lazy_storage.width:
            child, size = part.expression(), part.lazy_storage.num_tokens
        else:
            child, size = part.matrix(part.dim() - 1), own.numel()
            own = torch.arange(size, device=own.device).view(own.shape)
        if child is None or child.depth > _MAX_DEPTH:
            return NotImplemented
        if any(isinstance(node, Operand) for node in child.walk(requiring_grad=True)):
            return NotImplemented  # If a loss left this part out, it would get None, not zeros.
        sizes.setdefault(child, size)
        positions.append(own + sum(list(sizes.values())[: list(sizes).index(child)]))
    source = Concatenate(list(sizes), list(sizes.values())) if len(sizes) > 1 else next(iter(sizes))
    node = SelectTokens(source, op(positions, dim).reshape(-1))
    if _holds_too_much(node, like.nbytes):
        return NotImplemented
    storage = parts[0].lazy_storage.derived(node, like, like.shape[-1])
    return parts[0].make(storage, like, grad_is_recorded=node.requires_grad)


def record_token_wise(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Element-wise operations, casts, and softmax or scatter along the vocabulary."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    lazy = [t for t in tensors if isinstance(t, Placeholder) and t.lazy_storage.node is not None]
    if not lazy or not _is_token_wise(op):
        return NotImplemented
    first, in_place = lazy[0], op._schema.is_mutable
    if in_place and not (first is args[0] and _can_overwrite(first)):
        return NotImplemented
    if not in_place and all(map(is_small, lazy)):
        return NotImplemented
    device = torch.device(kwargs.get("device") or first.device)
    # A ``device_map`` moves the outputs to the first device. A move to the host is to free memory.
    if device != first.device and (device.type != first.device.type or device.index is None):
        return NotImplemented
    if kwargs.get("pin_memory") or kwargs.get("layout", torch.strided) != torch.strided:
        return NotImplemented
    if not all(_can_combine(t, first.device) for t in tensors):
        return NotImplemented

    kwargs = {key: value for key, value in kwargs.items() if key != "device"}
    meta_args, meta_kwargs = tree_map_only(Tensor, _as_meta, (tuple(args), kwargs))
    try:
        result = op(*meta_args, **meta_kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return NotImplemented  # The real operation will raise the error that users know.
    own_axis = first.vocabulary_axis()
    if own_axis is None or result.numel() == 0 or result.is_complex():
        return NotImplemented
    axis = own_axis + result.dim() - first.dim()
    # The axes from outermost to innermost in the result's memory: the order of its tokens.
    order = sorted(range(result.dim()), key=lambda d: (d == axis, -result.stride(d)))
    if not result.permute(order).is_contiguous():
        return NotImplemented
    args = list(args)
    if op.overloadpacket in _ALONG_AN_AXIS:
        if args[1] % result.dim() != axis or not _scatter_is_token_wise(op, args, axis):
            return NotImplemented
        args[1] = 1

    # Its copy and the gradient's accumulator would take more than the logits do.
    if any(_is_large_and_trained(t, result) for t in tensors):
        return NotImplemented
    head_device = next(filter(_is_trained, lazy), first).lazy_storage.head_device
    nodes = {id(t): _as_node(t, result, order, head_device) for t in tensors}
    if any(node is None or node.depth > _MAX_DEPTH for node in nodes.values()):
        return NotImplemented
    kwargs.pop("memory_format", None)
    args, kwargs = tree_map_only(Tensor, lambda t: nodes[id(t)], (args, kwargs))
    if op.overloadpacket in _CONSTANTS:
        args[0] = detached(args[0])
    node = Call(op, args, kwargs, requires_grad=result.is_floating_point())
    nbytes = result.numel() * max(result.element_size(), first.element_size())
    if len(nodes) > 1 and _holds_too_much(node, nbytes):  # Only a further input adds to it.
        return NotImplemented
    if in_place and first.lazy_storage.node is None:  # Its head is on another device.
        return NotImplemented
    if in_place:
        first.lazy_storage.node = node
        first.grad_is_recorded, first.cloned_from = node.requires_grad, None
        first.lazy_storage.writes += 1
        return first
    storage = first.lazy_storage.derived(node, result, result.shape[axis], device)
    made = first.make(storage, result, grad_is_recorded=node.requires_grad)
    if op is aten.clone.default and first.requires_grad and not torch.is_grad_enabled():
        with torch.enable_grad():
            made.cloned_from = _as_node(first, result, order, head_device)
    return made


def _holds_too_much(node: Node, nbytes: int) -> bool:
    """Whether an expression keeps far more alive than its ``nbytes`` of values would.

    A running average of logits would otherwise keep the inputs and weights of every step.
    """
    heads = node.saved_heads()
    weights = {id(head.snapshot.values): head.snapshot.history for head in heads}
    if max(Counter(weights.values()).values()) > _MAX_WEIGHT_VERSIONS:
        return True
    copies = [head.values()[0] for head in heads[1:]]
    copies += [part.values for part in node.walk() if isinstance(part, Operand)]
    return sum(copy.nbytes for copy in copies) > _MAX_COPIES * nbytes


def _is_token_wise(op: Any) -> bool:
    if any(argument.is_out for argument in op._schema.arguments) or len(op._schema.returns) != 1:
        return False
    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENT_WISE | _ALONG_AN_AXIS


def _scatter_is_token_wise(op: Any, args: Sequence[Any], axis: int) -> bool:
    if op.overloadpacket not in _SCATTERS:
        return True
    shapes = [[*t.shape[:axis], *t.shape[axis + 1 :]] for t in args if isinstance(t, Tensor)]
    return isinstance(args[0], Placeholder) and all(shape == shapes[0] for shape in shapes)


def _has_recorded_grad(tensor: Placeholder) -> bool:
    """Whether ``tensor`` requires a gradient now, through recorded operations only."""
    node = tensor.expression()
    return node is not None and node.requires_grad


def _can_overwrite(tensor: Placeholder) -> bool:
    # A write that autograd does not see changes the values but not the gradient; a write that it
    # sees through one alias is unseen through a detached one.
    node = tensor.lazy_storage.node
    assert node is not None
    return tensor.covers_storage() and (not node.requires_grad or _has_recorded_grad(tensor))


def _can_combine(tensor: Tensor, device: torch.device) -> bool:
    if isinstance(tensor, Placeholder):
        return tensor.device == device
    return has_dense_data(tensor) and (tensor.device == device or tensor.dim() == 0)


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_large_and_trained(tensor: Tensor, result: Tensor) -> bool:
    is_large = not isinstance(tensor, Placeholder) and tensor.numel() == result.numel()
    return is_large and _is_trained(tensor)


def _as_meta(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Placeholder):
        return tensor.as_meta()
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _as_node(tensor: Tensor, result: Tensor, order: list[int], device: torch.device) -> Node | None:
    """Return ``tensor`` as a node on ``device``, broadcast over the tokens of ``result``."""
    axis = order[-1]
    one_per_token = [1 if d == axis else size for d, size in enumerate(result.shape)]
    if isinstance(tensor, Placeholder) and (
        tensor.lazy_storage.node is None or tensor.lazy_storage.head_device != device
    ):
        if _is_trained(tensor):
            return None
        tensor = materialize_storage(tensor, "an operand")
    if isinstance(tensor, Placeholder):
        own_axis = tensor.vocabulary_axis()
        if own_axis is None or own_axis + result.dim() - tensor.dim() != axis:
            return None
        if tensor.covers_storage() and tensor.shape == result.shape and result.is_contiguous():
            return tensor.expression()
        return tensor.matrix(
            own_axis, tensor.token_positions(own_axis).expand(one_per_token).permute(order)
        )

    differentiable, own_device = tensor if _is_trained(tensor) else None, tensor.device
    if tensor.dim() == 0:
        scalar = tensor.detach().to("cpu" if tensor.is_cpu else device, copy=True)
        return Operand(scalar, differentiable, lambda grad: grad.to(own_device))
    values = tensor.detach() if differentiable is not None else _unexpanded(tensor.detach())
    values = values[(None,) * (result.dim() - tensor.dim())].permute(order)
    shape, original, inverse = values.shape, tensor.shape, [order.index(d) for d in sorted(order)]
    operand = Operand(
        values.to(device, copy=True, memory_format=torch.contiguous_format).view(-1, shape[-1]),
        differentiable,
        lambda grad: grad.view(shape).permute(inverse).reshape(original).to(own_device),
    )
    positions = torch.arange(len(operand.values), device=device).view(shape[:-1])
    selected = positions.expand([result.shape[d] for d in order[:-1]])
    return SelectTokens(operand, selected.reshape(-1))


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo ``expand``, so that a mask spread over the vocabulary is not copied in full."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
