"""Puts a chunk loop into autograd, and chooses the way to its gradients.

There are three. A scalar's gradients are known up to a factor, so the loop can compute them in the
forward pass (``_EarlyGrads``). A fused loss on a trained head can go by blocks of the vocabulary
(``StoredLogits``). Any loop can run again in the backward pass.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.accumulators import (
    Accumulator,
    Grads,
    GradSums,
    keeps_logits_grad,
    new_accumulator,
)
from fixkit.fixes.loss.chunked.blocks import BlockLoss, backpropagate_blocks
from fixkit.fixes.loss.chunked.linear import LinearInputs
from fixkit.fixes.loss.chunked.loop import ChunkLoop, FusedOp, positions_where
from fixkit.fixes.loss.chunked.sizes import prefers_blocks
from fixkit.fixes.loss.chunked.stored import StoredLogits, Term
from fixkit.fixes.loss.torch_utils import at_least_fp32, without_autocast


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
class _Job:
    """One loop's part of a backward pass.

    Attributes:
        grad_output: ``[num_tokens, ...]``, the gradient of each token's result.
        may_be_masked: Whether to look for tokens whose gradient is zero, and leave them out.
        term: What the forward pass left for a pass by blocks.
    """

    loop: ChunkLoop
    grad_output: Tensor
    may_be_masked: bool
    term: Term | None

    def run_in_chunks(self, accumulators: Mapping[LinearInputs, Accumulator]) -> None:
        """Run the loop again, with gradients."""
        loop, grad = self.loop, self.grad_output
        if self.may_be_masked:
            has_grad = (grad != 0).reshape(loop.num_tokens, grad.shape[1:].numel()).any(1)
            kept = (
                positions_where(has_grad) if loop.kept is None else loop.kept[has_grad[loop.kept]]
            )
            loop = dataclasses.replace(loop, kept=kept)
        loop.run(grad, accumulators)


class _HeadBackward:
    """What the losses have sent to one call of a head, in one backward pass.

    Attributes:
        jobs: The loops that are yet to run. Their gradient reaches nothing but this head.
    """

    def __init__(self, linear: LinearInputs) -> None:
        self.jobs: list[_Job] = []
        self._linear = linear
        self._accumulator: Accumulator | None = None

    def accumulator(self) -> Accumulator:
        """Return the one accumulator of all chunk loops."""
        if self._accumulator is None:
            self._linear.release()
            self._accumulator = new_accumulator(self._linear)
        return self._accumulator

    def add(self, sums: GradSums) -> None:
        """Take gradients that a forward pass computed."""
        if self._accumulator is not None:
            assert isinstance(self._accumulator, GradSums)
            sums.merge(self._accumulator)
        self._accumulator = sums

    def finish(self) -> Grads:
        """Run the jobs, and return the head's gradients."""
        if not self.jobs and self._accumulator is None:
            self._linear.release()
            inputs = self._linear.differentiable
            return [None if tensor is None else tensor.new_zeros(tensor.shape) for tensor in inputs]
        by_blocks = [
            BlockLoss(job.loop, job.term, job.grad_output, job.may_be_masked)
            for job in self.jobs
            if job.term is not None
        ]
        with torch.no_grad(), without_autocast(self._linear.device):
            if self._accumulator is None and len(by_blocks) == len(self.jobs):
                return backpropagate_blocks(by_blocks)
            for job in self.jobs:
                job.run_in_chunks({self._linear: self.accumulator()})
            return self.accumulator().take()


@dataclass
class _Pass:
    """Keeps a head's work alive until it is taken, or until the backward pass ends or fails."""

    work: _HeadBackward | None

    def __call__(self) -> None:
        self.work = None


class BackwardQueue:
    """Collects the losses of one call of a head, so that they share one gradient of its weight.

    Each loss's autograd node leaves its work here, and returns no gradient for the head. The head's
    node, which autograd runs after them all, calls ``run``.
    """

    def __init__(self, linear: LinearInputs) -> None:
        self._linear = weakref.ref(linear)
        self._device, self._stream = linear.device, _current_stream(linear.device)
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def is_on_this_stream(self) -> bool:
        """Between streams, autograd orders only the work whose results pass through it."""
        return _current_stream(self._device) == self._stream

    def current(self, linear: LinearInputs) -> _HeadBackward:
        """Return the work of the backward pass that is running."""
        task = torch._C._current_graph_task_id()
        if (running := self._passes.get(task)) is None:
            running = self._passes[task] = _Pass(_HeadBackward(linear))
            torch.autograd.Variable._execution_engine.queue_callback(running)
        assert running.work is not None
        return running.work

    def run(self) -> Grads:
        """Return the gradients that this backward pass has sent here."""
        running = self._passes.pop(torch._C._current_graph_task_id(), None)
        if running is not None and running.work is not None:
            work, running.work = running.work, None
            return work.finish()
        if (linear := self._linear()) is not None:
            linear.release()
        return [None] * 3


def _current_stream(device: torch.device) -> object:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class _EarlyGrads:
    """The gradients of a scalar, computed in its forward pass for a ``grad_output`` of one."""

    def __init__(self, sums: dict[LinearInputs, GradSums]) -> None:
        self.sums: dict[LinearInputs, GradSums] | None = sums
        self.extra: Grads = []
        for linear in sums:
            if linear.trains_weight:
                linear.held = weakref.ref(self)

    def release(self) -> None:
        self.sums, self.extra = None, []


@dataclass
class _State:
    """The arguments of ``run_with_autograd``, and what the forward pass left for the backward."""

    loop: ChunkLoop
    reduce: bool
    factor: Tensor | None
    full_logits: FullLogitsBackward | None
    queues: Mapping[LinearInputs, BackwardQueue]
    early: _EarlyGrads | None = None
    term: Term | None = None


def run_with_autograd(
    loop: ChunkLoop,
    *,
    reduce: bool,
    factor: Tensor | None = None,
    full_logits: FullLogitsBackward | None = None,
    queues: Mapping[LinearInputs, BackwardQueue] | None = None,
) -> tuple[Tensor, ...]:
    """Return the loop's results, of which the first is differentiable.

    Args:
        reduce: Whether to sum the first result over the tokens.
        factor: Multiplies each token's result in that sum. A scalar or ``[num_tokens]``, with no
            gradient.
        full_logits: Without it, second derivatives and batched gradients are refused.
        queues: Those of the heads whose own autograd node runs one. A head that the loop does not
            read, such as an unused part of a ``cat``, gets zeros: optimizers skip a None.
    """
    state = _State(loop, reduce, factor, full_logits, queues or {})
    logits = None if full_logits is None else full_logits.logits
    inputs = [tensor for linear in loop.trained for tensor in linear.differentiable]

    # Autograd keeps a pack hook for as long as it keeps saved tensors, so the state, and the head's
    # inputs in it, are freed with the graph. The hook also hides the graphs that a chunk op builds
    # for itself from activation checkpointing and offloading.
    def pack(tensor: Tensor, _kept_alive: _State = state) -> Tensor:
        return tensor.detach()

    with_grad = torch.is_grad_enabled() and not (full_logits and full_logits.is_needed())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = _ChunkedFunction.apply(  # type: ignore[no-untyped-call]
            state, with_grad, logits, *inputs, *loop.chunk_op.extra_inputs
        )
    return tuple(results)


class _ChunkedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: _State, with_grad: bool, logits: Tensor | None, *inputs: Tensor | None
    ) -> Any:
        with_grad = with_grad and any(ctx.needs_input_grad[3:])
        first, *rest = _forward(state) if with_grad else state.loop.run()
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
        early, state.early = state.early, None
        no_grads = (None,) * len(ctx.needs_input_grad[3:])
        if grad_output is None:
            return None, None, None, *no_grads
        per_token = _per_token_grad(state, grad_output)
        higher_order_or_batched = torch.is_grad_enabled() or is_batched(grad_output)
        if full_logits is not None and (higher_order_or_batched or full_logits.is_needed()):
            for linear in loop.trained:
                linear.release()
            return None, None, full_logits.gradient(per_token), *no_grads
        if higher_order_or_batched:
            raise FixkitError(
                "A chunked loss function has no second derivative and no batched one. Leave out "
                "create_graph and is_grads_batched, or compute this loss from the full logits."
            )
        queued = {
            head: queue.current(head)
            for head, queue in state.queues.items()
            if queue.is_on_this_stream()
        }
        if not any(ctx.needs_input_grad[3:]):
            return None, None, None, *no_grads
        work = {head: queued.get(head) or _HeadBackward(head) for head in loop.trained}
        # On an accelerator a look at the gradient is a sync, and ``kept`` has taken one already.
        may_be_masked = not state.reduce and (per_token.is_cpu or loop.kept is None)
        extra = _send(_Job(loop, per_token, may_be_masked, state.term), early, grad_output, work)
        grads = ([None] * 3 if head in queued else one.finish() for head, one in work.items())
        return None, None, None, *itertools.chain(*grads), *extra


def _send(
    job: _Job,
    early: _EarlyGrads | None,
    grad_output: Tensor,
    work: Mapping[LinearInputs, _HeadBackward],
) -> Grads:
    """Give the heads their part of a job, and return the gradients of its ``extra_inputs``."""
    if early is not None and early.sums is not None:
        sums, extra = early.sums, early.extra
        early.release()
        for linear, one in sums.items():
            # With no token kept, the gradients stay zero even if the loss was divided by zero.
            if job.loop.num_kept:
                one.scale(grad_output)
            work[linear].add(one)
        return [
            grad.mul_(grad_output.to(grad.device))
            if grad is not None and job.loop.num_kept
            else grad
            for grad in extra
        ]
    if len(work) == 1 and not job.loop.chunk_op.extra_inputs:
        # Other nodes may have the same gradient, and write to it before the head's turn.
        job.grad_output = job.grad_output.clone()
        next(iter(work.values())).jobs.append(job)
        return []
    job.run_in_chunks({linear: one.accumulator() for linear, one in work.items()})
    return job.loop.chunk_op.take_extra_grads()


def _forward(state: _State) -> Sequence[Tensor]:
    """Return the loop's results, and do what can be done now of its backward pass."""
    loop = state.loop
    linear = loop.heads[0].linear
    is_early = state.reduce and all(map(_can_compute_grads_in_forward, loop.trained))
    if isinstance(loop.chunk_op, FusedOp) and loop.trained == [linear] and loop.num_kept:
        held = linear.held()
        suits = not is_early or prefers_blocks(
            loop.num_kept, linear.weight_like, linear.dtype, linear.device
        )
        if held is None and linear.trains_weight and suits:
            held = StoredLogits(linear, loop.chunk_size)
        if isinstance(held, StoredLogits):
            losses, state.term = held.run(loop)
            # A teacher may change before the backward pass. Only a deferred one has a snapshot.
            has_bare_teacher = len(loop.heads) > 1 and not state.queues
            if has_bare_teacher and state.reduce and linear.dtype != torch.float16:
                loss = BlockLoss(loop, state.term, _per_token_grad(state, None), False)
                with without_autocast(linear.device):
                    state.early = _EarlyGrads({linear: GradSums(backpropagate_blocks([loss]))})
            return (losses,)
    if not is_early:
        return loop.run()
    state.early = _EarlyGrads({linear: GradSums.zeros(linear) for linear in loop.trained})
    results = loop.run(_per_token_grad(state, None), state.early.sums)
    state.early.extra = loop.chunk_op.take_extra_grads()
    return results


def _can_compute_grads_in_forward(linear: LinearInputs) -> bool:
    if linear.dtype == torch.float16:
        return False  # fp16 gradients underflow unless the scaler's factor is already in them.
    if not linear.trains_weight:
        return True
    # Holding the weight's gradient must cost no more than holding the logits and their softmax.
    is_small = linear.weight_like.shape[1] <= 2 * linear.num_tokens
    return is_small and not keeps_logits_grad(linear) and linear.held() is None


def is_batched(tensor: Tensor) -> bool:
    """Whether this is a gradient of ``is_grads_batched``, which takes no write in place."""
    return torch._C._dispatch_keys(tensor).has(torch._C._dispatch_key_parse("Batched"))


def _per_token_grad(state: _State, grad_output: Tensor | None) -> Tensor:
    linear = state.loop.heads[0].linear
    if grad_output is None:
        grad_output = torch.ones((), dtype=at_least_fp32(linear.dtype), device=linear.device)
    if not state.reduce:
        return grad_output
    scaled = grad_output if state.factor is None else grad_output * state.factor
    return scaled.expand(state.loop.num_tokens)
