"""Runs a batch whose samples will not stack through a ``Trainer``, one part at a time.

One part stands in for the batch in ``state.batch``, so that algorithms and callbacks see an
ordinary one. The ``DataSpec`` counts and splits the whole batch in its place.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from composer import DataSpec, State
from composer.utils import dist, ensure_tuple
from torch import Tensor

from fixkit import Report
from fixkit.adapting import Apart, Method, SplitBatch, Unchanged, Wrapped
from fixkit_composer import private_api

Submit = Callable[[Tensor], Tensor | None]


def can_train_apart(state: State) -> bool:
    """False if the ranks confer in every forward pass, as under ``"auto"`` microbatching."""
    return not (state.auto_microbatching and dist.get_world_size() > 1)


class ApartHooks:
    """Follows the split batches of one trainer.

    Attributes:
        is_deferred: Whether the backward pass that Composer is about to run is one with no effect:
            the real one comes with the microbatch's last part.
    """

    def __init__(self, report: Report) -> None:
        self.is_deferred = False
        self._report = report
        self._submit: Callable[[Any], Any] | None = None

    def follow(self, spec: DataSpec, state: State) -> None:
        """Look out for split batches from this spec's loader."""
        if (hooks := _hooks_of(spec)) is None or hooks.state() is not state:
            Wrapped(spec, "batch_transforms", _SpecHooks(spec, state, self._report))

    def before_backward(self, loss: Any) -> Any:
        """Return what Composer is to backpropagate in place of ``loss``."""
        return loss if self._submit is None else self._submit(loss)

    def train_microbatch(
        self, trainer: Any, run: Method, scales: bool, batch_size: float, is_final: bool
    ) -> Any:
        """Do ``_train_microbatch`` for the split batch that is in ``state.batch``."""
        state = trainer.state
        spec: Any = private_api.train_spec(trainer)
        hooks: Any = _hooks_of(spec)
        batch: SplitBatch = state.batch

        def size(part: Any) -> float:
            if trainer.accumulate_train_batch_on_tokens:
                return float(spec.get_num_tokens_in_batch(part, token_type="loss_generating"))
            return float(spec.get_num_samples_in_batch(part))

        def prepare(part: Any) -> Any:
            return spec.microbatch_transforms(state.device.batch_to_device(part))

        whole = size(batch)
        pairs = list(zip(map(prepare, batch.parts), batch.indices, strict=True))
        if not size(pairs[-1][0]):  # Composer would multiply the last part's loss by 0.
            pairs.sort(key=lambda pair: bool(size(pair[0])))
        batch.parts, batch.indices = (list(each) for each in zip(*pairs, strict=True))
        last = batch.parts[-1]

        def run_part(part: Any, submit: Submit) -> Any:
            members: dict[str, Tensor] = {}
            state.batch, self._submit = part, functools.partial(self._swap_loss, submit, members)
            # Composer scales a loss by its part's share. The last one's must be the microbatch's.
            divisor = batch_size * (size(part) / whole if whole and part is last else 1)
            try:
                return run(scales, divisor, is_final and part is last), members
            finally:
                self._submit, self.is_deferred = None, False

        outcome = hooks.apart.train(
            batch,
            run_part,
            state.model,
            prepare=lambda collated: prepare(spec.batch_transforms(collated)),
            owners=[*state.algorithms, *state.callbacks],
            passes=1,
        )
        logged = outcome.outputs[-1][0]
        for name in logged.keys() - {"total"}:
            values = [members.get(name) for _, members in outcome.outputs]
            logged[name] = outcome.weighted(values) * whole / batch_size
        return logged

    def _swap_loss(self, submit: Submit, members: dict[str, Tensor], loss: Any) -> Any:
        """Composer trains on a dict's ``total``, or else on the sum of the members' means."""
        each = ensure_tuple(loss)
        named = loss if isinstance(loss, dict) else {f"loss{i}": v for i, v in enumerate(each)}
        own = named["total"] if "total" in named else functools.reduce(torch.add, map(_mean, each))
        total = submit(own)
        self.is_deferred = total is None
        if total is None:
            total = own.detach().requires_grad_().clone()
        if not isinstance(loss, dict) and len(each) == 1:
            return total
        members.update({name: value.detach().mean() for name, value in named.items()})
        return {**members, "total": total}


class _SpecHooks:
    """Wraps ``batch_transforms``, the first to get a batch, and the rest once a batch is split."""

    def __init__(self, spec: DataSpec, state: State, report: Report) -> None:
        self.state = weakref.ref(state)
        self._spec: Callable[[], Any] = weakref.ref(spec)
        self._report = report
        self._batch: SplitBatch | None = None
        self._stand_in: Any = None
        self._is_unchanged = Unchanged(None)
        self._is_due = False

    @functools.cached_property
    def apart(self) -> Apart:
        return Apart(self._report, self._spec().dataloader)

    def __call__(self, transform: Method, /, batch: Any) -> Any:
        self._is_due = isinstance(batch, SplitBatch)
        if not self._is_due:
            return transform(batch)
        if self._batch is None:
            Wrapped(self._spec(), "get_num_samples_in_batch", self._count)
            Wrapped(self._spec(), "get_num_tokens_in_batch", self._count)
            Wrapped(self._spec(), "split_batch", self._split)
            Wrapped(self._spec(), "microbatch_transforms", _unless_split)
        batch.parts = [transform(part) for part in batch.parts]
        self._batch, self._stand_in = batch, copy.deepcopy(batch.parts[-1])
        self._is_unchanged = Unchanged(self._stand_in)
        return self._stand_in

    def _count(self, count: Method, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        batch = self._batch if batch is self._stand_in else batch
        if not isinstance(batch, SplitBatch):
            return count(batch, *args, **kwargs)
        return sum(count(part, *args, **kwargs) for part in batch.parts)

    def _split(self, split: Method, /, batch: Any, size: Any) -> Any:
        """Return the microbatches that the batch would have if it stacked, each in parts."""
        whole, is_due, self._is_due = self._batch, self._is_due, False
        if whole is None or not (is_due or batch is self._stand_in):
            return split(batch, size)
        if not self._is_unchanged(batch):
            reason = "An algorithm or callback changes the batch, and would change only one part."
            self.apart.refuse(whole, reason)
        if not isinstance(size, int):
            self.apart.refuse(whole, "The microbatch size is a fraction.")
        # A microbatch's step may change its batch, and Composer may run it again.
        pieces = _pieces(copy.deepcopy(whole.parts), whole.indices, split)
        if not torch.is_grad_enabled():  # Metrics add up over microbatches of any size.
            self.apart.report_evaluation(whole)
            return pieces
        starts = range(0, len(pieces), size)
        return [_microbatch(whole, pieces[start : start + size]) for start in starts]


def _pieces(parts: list[Any], indices: list[list[int]], split: Method) -> list[Any]:
    """Return a batch for each sample, in order: Composer drops the last if it is a repeat."""
    by_place: dict[int, Any] = {}
    for part, places in zip(parts, indices, strict=True):
        by_place.update(zip(places, split(part, 1) if len(places) > 1 else [part], strict=True))
    return [by_place[place] for place in sorted(by_place)]


def _microbatch(whole: SplitBatch, pieces: list[Any]) -> SplitBatch:
    return SplitBatch(pieces, [[i] for i in range(len(pieces))], whole.cause, whole.samples)


def _unless_split(transform: Method, /, batch: Any) -> Any:
    return batch if isinstance(batch, SplitBatch) else transform(batch)


def _hooks_of(spec: DataSpec) -> _SpecHooks | None:
    hooks = getattr(spec.batch_transforms, "wrapper", None)
    return hooks if isinstance(hooks, _SpecHooks) else None


def _mean(loss: Tensor) -> Tensor:
    return loss.mean() if loss.dim() else loss
