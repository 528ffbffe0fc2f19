"""Puts a job into autograd."""

from __future__ import annotations

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.linear import wide
from fixkit.fixes.loss.job import Job, rows_where


class Detour(Protocol):
    """A second way back, through full logits, for the backward passes that need them."""

    @property
    def anchor(self) -> Tensor:
        """The logits. They are an input of the job in autograd's graph, used or not."""

    def is_needed(self) -> bool:
        """Whether someone is waiting for the gradient of the logits themselves."""

    def gradient(self, upstream: Tensor) -> Tensor:
        """Return the gradient of ``anchor``, given that of the job's rows."""


@dataclass
class _Work:
    job: Job
    total: bool
    factor: Tensor | None
    detour: Detour | None
    ready: list[Tensor | None] | None = None


def run_job(
    job: Job, *, total: bool, factor: Tensor | None = None, detour: Detour | None = None
) -> tuple[Tensor, ...]:
    """Return the job's results, differentiably.

    With ``total``, the first result is summed over the rows, each times ``factor`` (a scalar or
    ``[count]``, with no gradient).
    """
    work = _Work(job, total, factor, detour)
    anchor = None if detour is None else detour.anchor

    # Autograd keeps a pack hook for as long as it keeps saved tensors, so the work, and the head's
    # inputs in it, go when the backward pass does. The hook also hides the row step's private
    # graphs from activation checkpointing and offloading.
    def pack(tensor: Tensor, _kept_alive: _Work = work) -> Tensor:
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        results = _Chunked.apply(work, anchor, *job.targets)  # type: ignore[no-untyped-call]
    return tuple(results)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, anchor: Tensor | None, *targets: Tensor | None) -> Any:
        job = work.job
        if work.total and any(ctx.needs_input_grad[2:]) and _worth_differentiating_now(job):
            (first, *rest), work.ready = job.run(_per_row(work, None))
        else:
            (first, *rest), _ = job.run()
        if work.total:
            first = (first if work.factor is None else first * work.factor).sum()
        ctx.work = weakref.ref(work)
        ctx.save_for_backward(torch.empty(0))
        ctx.set_materialize_grads(False)
        return first, *rest

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises torch's own error if the graph has been freed.
        work: _Work = ctx.work()
        job = work.job
        ready, work.ready = work.ready, None
        nothing = (None,) * len(job.targets)
        if upstream is None:
            return None, None, *nothing
        unusual = torch.is_grad_enabled() or _is_batched(upstream)
        if work.detour is not None and (unusual or work.detour.is_needed()):
            return None, work.detour.gradient(_per_row(work, upstream)), *nothing
        if unusual:
            raise FixkitError(
                "A chunked loss function has no second derivative and no batched one. Leave out "
                "create_graph and is_grads_batched, or compute this loss from the full logits."
            )
        if ready is None:
            rows = _per_row(work, upstream)
            return None, None, *_without_idle_rows(job, rows).run(rows)[1]
        # With no row kept, the gradients stay zero even if the loss was divided by zero.
        if job.kept is None or len(job.kept):
            for grad in ready:
                if grad is not None:
                    grad.mul_(upstream.to(grad.device))
        return None, None, *ready


def _is_batched(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C._dispatch_key_parse("Batched"))


def _worth_differentiating_now(job: Job) -> bool:
    """A scalar's gradients are known up to a factor in the forward pass, which saves a matmul."""
    for head in job.heads:
        weight = head.targets[1]
        if head.linear.dtype == torch.float16 and any(t is not None for t in head.targets):
            return False  # fp16 gradients underflow unless the scaler's factor is already in them.
        if weight is not None and weight.shape[1] > 2 * job.count:
            return False  # Holding the weight's gradient would cost more than holding the logits.
    return True


def _per_row(work: _Work, upstream: Tensor | None) -> Tensor:
    linear = work.job.heads[0].linear
    if upstream is None:
        upstream = torch.ones((), dtype=wide(linear.dtype), device=linear.device)
    if not work.total:
        return upstream
    return (upstream if work.factor is None else upstream * work.factor).expand(work.job.count)


def _without_idle_rows(job: Job, upstream: Tensor) -> Job:
    """Leave out the rows whose result was masked away afterwards."""
    busy = (upstream != 0).reshape(job.count, upstream.shape[1:].numel()).any(1)
    kept = rows_where(busy) if job.kept is None else job.kept[busy[job.kept]]
    return dataclasses.replace(job, kept=kept)
