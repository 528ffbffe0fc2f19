"""The chunk loop, and the ``autograd.Function`` that runs it.

For each chunk of tokens, the loop computes the logits, lets a ``ChunkOp`` turn them into results
and overwrite them with their gradient, and backpropagates that to the head's inputs.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fixkit.common.host_sync import to_device
from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.linear import ChunkMatmuls, HeadSlice, Positions
from fixkit.fixes.loss.chunked.sizes import slice_rows
from fixkit.fixes.loss.torch_utils import at_least_fp32, without_autocast


class ChunkOp:
    """Computes each token's results, such as its loss, from that token's logits alone.

    Attributes:
        accepts_strided: Whether it accepts logits that are not contiguous.
        extra_inputs: Tensors besides the heads' inputs that require a gradient.
    """

    accepts_strided = True
    extra_inputs: Sequence[Tensor] = ()

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        """Return the results, ``[tokens, ...]`` each. Only the first is differentiable.

        Args:
            logits: ``[tokens, width]`` for each head. The op may overwrite them.
            positions: Which tokens of the loop these are.
            grad_output: The gradient of the first result. If given, the op overwrites the logits
                with their gradient, for each head that requires one.
        """
        raise NotImplementedError

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        """Whether the op makes no large temporary, and so can take a whole chunk at once."""
        return False

    def take_extra_grads(self) -> list[Tensor | None]:
        """Return the gradients of ``extra_inputs`` accumulated since the last call."""
        return []


@dataclass
class ChunkLoop:
    """Runs a ``ChunkOp`` over the logits of one or more heads.

    Attributes:
        chunk_size: How many tokens' logits exist at a time.
        kept: The positions of the tokens to compute, or None for all. The others give zero.
    """

    heads: Sequence[HeadSlice]
    chunk_op: ChunkOp
    num_tokens: int
    chunk_size: int
    kept: Tensor | None = None

    @property
    def differentiable(self) -> list[Tensor | None]:
        """The inputs in the order of ``run``'s gradients; None for one that requires none."""
        return [
            *(t for head in self.heads for t in head.differentiable),
            *self.chunk_op.extra_inputs,
        ]

    def run(self, grad_output: Tensor | None = None) -> tuple[list[Tensor], list[Tensor | None]]:
        """Return the results and the inputs' gradients. The loop never syncs with the device.

        Args:
            grad_output: ``[num_tokens, ...]``, the gradient of the first result. Without it, no
                gradients are computed.
        """
        first = self.heads[0].linear
        num_kept = self.num_tokens if self.kept is None else len(self.kept)
        widest = max(head.width for head in self.heads)
        in_place = self.chunk_op.is_in_place([head.linear.dtype for head in self.heads])
        slice_size = self.chunk_size if in_place else slice_rows(widest, first.device)
        column_major = in_place and first.device.type == "cpu" and self.chunk_op.accepts_strided
        results: list[Tensor] = []
        with torch.no_grad(), without_autocast(first.device):
            matmuls = [
                ChunkMatmuls(
                    head,
                    self.chunk_size,
                    num_kept,
                    backward=grad_output is not None,
                    column_major=column_major,
                )
                for head in self.heads
            ]
            for start, stop in _spans(0, num_kept, self.chunk_size):
                logits = [one.project(self._positions(start, stop)) for one in matmuls]
                for low, high in _spans(start, stop, slice_size):
                    positions = self._positions(low, high)
                    logits_slice = [part[low - start : high - start] for part in logits]
                    grad_slice = None if grad_output is None else grad_output[positions]
                    parts = self.chunk_op(logits_slice, positions, grad_slice)
                    results = results or [
                        p.new_zeros((self.num_tokens, *p.shape[1:])) for p in parts
                    ]
                    for result, part in zip(results, parts, strict=True):
                        result[positions] = part
                for one, grad in zip(matmuls, logits, strict=True):
                    one.accumulate(grad)
        results = results or [
            torch.zeros(self.num_tokens, dtype=at_least_fp32(first.dtype), device=first.device)
        ]
        grads = [grad for one in matmuls for grad in one.grads]
        return results, grads + self.chunk_op.take_extra_grads()

    def _positions(self, start: int, stop: int) -> Positions:
        return slice(start, stop) if self.kept is None else self.kept[start:stop]


def positions_where(keep: Tensor, device: torch.device | None = None) -> Tensor | None:
    """Return ``ChunkLoop.kept`` for a flat boolean mask. One on the host needs no sync."""
    kept = keep.nonzero().squeeze(1)
    return None if len(kept) == len(keep) else to_device(kept, device or keep.device)


def _spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + size, stop)) for low in range(start, stop, size))


class FullLogitsBackward(Protocol):
    """A backward pass through the full logits, for the cases that chunks cannot serve."""

    @property
    def logits(self) -> Tensor:
        """The logits. They are an input of the loop's autograd node, used or not."""

    def is_needed(self) -> bool:
        """Whether a hook, ``retain_grad`` or ``autograd.grad`` wants the logits' own gradient."""

    def gradient(self, grad_output: Tensor) -> Tensor:
        """Return the gradient of ``logits``, given that of each token's result."""


@dataclass
class _State:
    """The arguments of ``run_with_autograd``, and any gradients that the forward pass computed."""

    loop: ChunkLoop
    reduce: bool
    factor: Tensor | None
    full_logits: FullLogitsBackward | None
    early_grads: list[Tensor | None] | None = None


def run_with_autograd(
    loop: ChunkLoop,
    *,
    reduce: bool,
    factor: Tensor | None = None,
    full_logits: FullLogitsBackward | None = None,
) -> tuple[Tensor, ...]:
    """Return the loop's results, of which the first is differentiable.

    Args:
        reduce: Whether to sum the first result over the tokens.
        factor: Multiplies each token's result in that sum. A scalar or ``[num_tokens]``, with no
            gradient.
        full_logits: Without it, second derivatives and batched gradients are refused.
    """
    state = _State(loop, reduce, factor, full_logits)
    logits = None if full_logits is None else full_logits.logits

    # Autograd keeps a pack hook for as long as it keeps saved tensors, so the state, and the head's
    # inputs in it, are freed with the graph. The hook also hides the graphs that a chunk op builds
    # for itself from activation checkpointing and offloading.
    def pack(tensor: Tensor, _kept_alive: _State = state) -> Tensor:
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = _ChunkedFunction.apply(state, logits, *loop.differentiable)  # type: ignore[no-untyped-call]
    return tuple(results)


class _ChunkedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: _State, logits: Tensor | None, *differentiable: Tensor | None
    ) -> Any:
        loop = state.loop
        if state.reduce and any(ctx.needs_input_grad[2:]) and _can_compute_grads_in_forward(loop):
            (first, *rest), state.early_grads = loop.run(_per_token_grad(state, None))
        else:
            (first, *rest), _ = loop.run()
        if state.reduce:
            first = (first if state.factor is None else first * state.factor).sum()
        ctx.state = weakref.ref(state)
        ctx.save_for_backward(torch.empty(0))
        ctx.set_materialize_grads(False)
        return first, *rest

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error if the graph has been freed.
        state: _State = ctx.state()
        loop, full_logits = state.loop, state.full_logits
        early_grads, state.early_grads = state.early_grads, None
        no_grads = (None,) * len(loop.differentiable)
        if grad_output is None:
            return None, None, *no_grads
        higher_order_or_batched = torch.is_grad_enabled() or _is_batched(grad_output)
        if full_logits is not None and (higher_order_or_batched or full_logits.is_needed()):
            return None, full_logits.gradient(_per_token_grad(state, grad_output)), *no_grads
        if higher_order_or_batched:
            raise FixkitError(
                "A chunked loss function has no second derivative and no batched one. Leave out "
                "create_graph and is_grads_batched, or compute this loss from the full logits."
            )
        if early_grads is None:
            per_token = _per_token_grad(state, grad_output)
            # On an accelerator that is a host sync, and the forward pass has had one for its mask.
            if per_token.is_cpu or (loop.kept is None and not state.reduce):
                loop = _without_masked_tokens(loop, per_token)
            return None, None, *loop.run(per_token)[1]
        # With no token kept, the gradients stay zero even if the loss was divided by zero.
        if loop.kept is None or len(loop.kept):
            for grad in early_grads:
                if grad is not None:
                    grad.mul_(grad_output.to(grad.device))
        return None, None, *early_grads


def _is_batched(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C._dispatch_key_parse("Batched"))


def _can_compute_grads_in_forward(loop: ChunkLoop) -> bool:
    """A scalar's gradients are known up to a factor in the forward pass, which saves a matmul."""
    for head in loop.heads:
        weight = head.differentiable[1]
        if head.linear.dtype == torch.float16 and any(t is not None for t in head.differentiable):
            return False  # fp16 gradients underflow unless the scaler's factor is already in them.
        if weight is not None and weight.shape[1] > 2 * loop.num_tokens:
            return False  # Holding the weight's gradient would cost more than holding the logits.
    return True


def _per_token_grad(state: _State, grad_output: Tensor | None) -> Tensor:
    linear = state.loop.heads[0].linear
    if grad_output is None:
        grad_output = torch.ones((), dtype=at_least_fp32(linear.dtype), device=linear.device)
    if not state.reduce:
        return grad_output
    scaled = grad_output if state.factor is None else grad_output * state.factor
    return scaled.expand(state.loop.num_tokens)


def _without_masked_tokens(loop: ChunkLoop, grad_output: Tensor) -> ChunkLoop:
    """Leave out the tokens whose gradient is zero, as when their result was masked afterwards."""
    has_grad = (grad_output != 0).reshape(loop.num_tokens, grad_output.shape[1:].numel()).any(1)
    kept = positions_where(has_grad) if loop.kept is None else loop.kept[has_grad[loop.kept]]
    return dataclasses.replace(loop, kept=kept)
