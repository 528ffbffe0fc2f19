"""The chunk loop: project some rows, run a row step on them, pass the gradient back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import Head, HeadPass, Ids, wide
from fixkit.fixes.loss.chunked.sizes import slice_rows


class RowStep:
    """Turns rows of logits into results, each row on its own.

    Attributes:
        takes_any_layout: Whether the rows that the step is given need not be contiguous.
        extras: Tensors besides the heads' inputs that take a gradient.
    """

    takes_any_layout = True
    extras: Sequence[Tensor] = ()

    def __call__(
        self, logits: Sequence[Tensor], ids: Ids, upstream: Tensor | None
    ) -> Sequence[Tensor]:
        """Return the results for rows ``ids``. Only the first result has a gradient.

        Args:
            logits: ``[rows, width]`` for each head. The step may overwrite them.
            ids: Which rows of the job these are.
            upstream: The gradient of the first result. If given, the step leaves the gradient of
                the logits in their place, for each head that learns.
        """
        raise NotImplementedError

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        """Whether the step makes no large temporary, and so can take a whole chunk at once."""
        return False

    def take_extra_grads(self) -> list[Tensor | None]:
        """Return the gradients of ``extras`` gathered since the last call."""
        return []


@dataclass
class Job:
    """A row step over the logits of one or more heads.

    Attributes:
        count: The number of rows.
        chunk: How many rows are projected at a time.
        kept: The rows to compute. The others give zero. None for all.
    """

    heads: Sequence[Head]
    step: RowStep
    count: int
    chunk: int
    kept: Tensor | None = None

    @property
    def targets(self) -> list[Tensor | None]:
        """The tensors that take gradients, in the order in which ``run`` returns those."""
        return [*(target for head in self.heads for target in head.targets), *self.step.extras]

    def run(self, upstream: Tensor | None = None) -> tuple[list[Tensor], list[Tensor | None]]:
        """Return the results and, given the first one's gradient ``[count, ...]``, the targets'.

        Nothing in the loop waits for the device.
        """
        first = self.heads[0].linear
        size = self.count if self.kept is None else len(self.kept)
        widest = max(head.width for head in self.heads)
        in_place = self.step.is_in_place([head.linear.dtype for head in self.heads])
        stride = self.chunk if in_place else slice_rows(widest, first.device)
        by_column = in_place and first.device.type == "cpu" and self.step.takes_any_layout
        results: list[Tensor] = []
        with torch.no_grad(), without_autocast(first.device):
            passes = [
                HeadPass(head, self.chunk, size, backward=upstream is not None, by_column=by_column)
                for head in self.heads
            ]
            for start, stop in _spans(0, size, self.chunk):
                logits = [one.project(self._ids(start, stop)) for one in passes]
                for low, high in _spans(start, stop, stride):
                    ids = self._ids(low, high)
                    rows = [part[low - start : high - start] for part in logits]
                    parts = self.step(rows, ids, None if upstream is None else upstream[ids])
                    results = results or [p.new_zeros((self.count, *p.shape[1:])) for p in parts]
                    for result, part in zip(results, parts, strict=True):
                        result[ids] = part
                for one, grad in zip(passes, logits, strict=True):
                    one.accumulate(grad)
        results = results or [torch.zeros(self.count, dtype=wide(first.dtype), device=first.device)]
        grads = [grad for one in passes for grad in one.grads]
        return results, grads + self.step.take_extra_grads()

    def _ids(self, start: int, stop: int) -> Ids:
        return slice(start, stop) if self.kept is None else self.kept[start:stop]


def rows_where(keep: Tensor) -> Tensor | None:
    """Return ``Job.kept`` for a flat boolean mask."""
    kept = keep.nonzero().squeeze(1)
    return None if len(kept) == len(keep) else kept


def _spans(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((low, min(low + step, stop)) for low in range(start, stop, step))


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which operations on ``device`` keep the dtypes that they are given."""
    try:
        return torch.autocast(device.type, enabled=False)
    except RuntimeError:  # This kind of device has no autocast to turn off.
        return contextlib.nullcontext()
