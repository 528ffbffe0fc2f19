"""The ``F.linear`` that returns deferred logits, and its node in autograd."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.deferred.after_backward import release_weights_after_backward
from fixkit.fixes.loss.deferred.expression import Logits
from fixkit.fixes.loss.deferred.head import SavedHead, WeightSnapshot
from fixkit.fixes.loss.deferred.reporting import LogitsUse
from fixkit.fixes.loss.deferred.storage import LazyStorage
from fixkit.fixes.loss.deferred.tensor import DeferredLogits


def deferred_linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, snapshot: WeightSnapshot, use: LogitsUse
) -> Tensor:
    """Stand in for ``F.linear(hidden, weight, bias)``, in the current grad mode.

    Args:
        hidden: ``[..., H]``.
        weight: ``[V, H]``.
        bias: ``[V]``.
        snapshot: The weight's values, in the dtype that the logits are to have.
        use: Is told what becomes of the logits.
    """
    shape = (*hidden.shape[:-1], weight.shape[0])
    flat_hidden = hidden.to(snapshot.values.dtype, copy=True).reshape(-1, hidden.shape[-1])
    saved_head = SavedHead(flat_hidden, weight, bias, snapshot, use)
    logits, *handles = _DeferredHead.apply(saved_head, shape, flat_hidden, weight, bias)  # type: ignore[no-untyped-call]
    saved_head.differentiable = tuple(
        None if tensor is None else handle
        for tensor, handle in zip(saved_head.differentiable, handles, strict=True)
    )
    result: Tensor = logits
    return result


class _DeferredHead(torch.autograd.Function):
    """Returns the logits, and a handle with no data for each of hidden, weight and bias.

    Chunked reductions take the handles as inputs, and leave their work in the head's queue.
    All outputs share this one autograd node, so it runs only after all of them, and after the
    backward hooks that DDP or FSDP has put on the logits.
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
        ctx.use = use = saved_head.use
        ctx.queue = saved_head.queue
        ctx.snapshot = weakref.ref(saved_head.snapshot)
        # As ``F.linear`` does, so that a later write to the weight is an error only if it is there.
        ctx.uncast_weight = None if weight.dtype == hidden.dtype else weight
        factor = weight if ctx.uncast_weight is None else saved_head.snapshot.values
        ctx.save_for_backward(
            hidden if weight.requires_grad else None, factor if hidden.requires_grad else None
        )
        node = Logits(saved_head)
        like = torch.empty(shape, dtype=hidden.dtype, device="meta")
        storage = LazyStorage(
            node, use.tokens, use.width, hidden.dtype, hidden.device, use.chunk_size, use.reporter
        )
        logits = DeferredLogits.make(storage, like, grad_is_recorded=node.requires_grad)
        handles = [
            None if t is None else t.new_empty_strided(t.shape, [0] * t.dim())
            for t in saved_head.differentiable
        ]
        return logits, *handles

    @staticmethod
    def backward(ctx: Any, full: Tensor | None, *sent: Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        ctx.use.backpropagated(in_full=full is not None)
        chunked = _sums(ctx.queue.run(), sent)
        release_weights_after_backward(ctx.snapshot if wanted[1] else lambda: None)
        if full is None:
            return None, None, *chunked
        hidden, weight = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.uncast_weight is not None:  # For a second derivative.
            weight = ctx.uncast_weight.to(full.dtype)
        full = full.reshape(-1, full.shape[-1])
        direct = (
            full @ weight if wanted[0] else None,
            full.T @ hidden if wanted[1] else None,
            full.sum(0) if wanted[2] else None,
        )
        return None, None, *_sums(chunked, direct)


def _sums(first: Sequence[Tensor | None], second: Sequence[Tensor | None]) -> list[Tensor | None]:
    """``first`` is overwritten, unless the sums take a gradient or a wider dtype."""

    def add(a: Tensor, b: Tensor) -> Tensor:
        in_place = a.dtype.itemsize >= b.dtype.itemsize and not torch.is_grad_enabled()
        return a.add_(b) if in_place else a + b

    pairs = zip(first, second, strict=True)
    return [a if b is None else b if a is None else add(a, b) for a, b in pairs]
