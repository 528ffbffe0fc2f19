"""``F.linear`` that returns deferred logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import matmul_dtype, wide
from fixkit.fixes.loss.deferred.nodes import Logits
from fixkit.fixes.loss.deferred.placeholder import Storage
from fixkit.fixes.loss.deferred.source import Source, protect_after_backward
from fixkit.fixes.loss.deferred.tensor import DeferredLogits
from fixkit.fixes.loss.deferred.witness import Witness


def deferred_linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    chunk: int,
    witness: Witness,
    transient: bool = False,
) -> Tensor:
    """Stand in for ``F.linear(hidden, weight, bias)``, as of this autocast state and grad mode.

    Args:
        hidden: ``[..., H]``.
        weight: ``[V, H]``.
        bias: ``[V]``.
        chunk: Tokens in a chunk.
        witness: Is told what becomes of the logits.
        transient: Whether the weight's memory is freed after this call, as under FSDP.
    """
    shape = (*hidden.shape[:-1], weight.shape[0])
    rows = hidden.to(matmul_dtype(hidden), copy=True).reshape(-1, hidden.shape[-1])
    source = Source(rows, weight, bias, chunk, witness)
    if transient:
        source.protect({})
    logits, *handles = _DeferredHead.apply(source, shape, rows, weight, bias)  # type: ignore[no-untyped-call]
    source.targets = tuple(
        None if target is None else handle
        for target, handle in zip(source.targets, handles, strict=True)
    )
    witness.deferred()
    result: Tensor = logits
    return result


class _DeferredHead(torch.autograd.Function):
    """Returns the logits, and a handle with no data for each of hidden, weight and bias.

    Chunked reductions send their gradients to the handles. All outputs meet again in this one
    node, so it runs only after whatever DDP or FSDP has put on the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        source: Source,
        shape: tuple[int, ...],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.parameters = [t for t in (weight, bias) if t is not None and t.is_leaf]
        node = Logits(source)
        like = torch.empty(shape, dtype=hidden.dtype, device="meta")
        cell = Storage.of_head(node, source)
        logits = DeferredLogits.make(cell, like, hidden.device, tracked=node.live)
        handles = [
            None
            if t is None
            else t.new_empty_strided(t.shape, [0] * t.dim(), dtype=wide(hidden.dtype))
            for t in source.targets
        ]
        return logits, *handles

    @staticmethod
    def backward(ctx: Any, full: Tensor | None, *chunked: Tensor | None) -> Any:
        protect_after_backward(ctx.parameters)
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
