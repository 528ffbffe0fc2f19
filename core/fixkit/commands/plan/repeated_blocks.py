"""Traces three of many identical blocks, and repeats the middle one's events for the rest."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fixkit.commands.plan.recorder import GRADIENTS, KINDS, Event, Recorder


class NotRepeatable(Exception):
    """The blocks do not simply follow each other, so each of them must be traced."""


class Repeat:
    """Skips the blocks between the second and the last: they return the second one's output.

    Attributes:
        times: How many blocks the second one stands for.
        start: The index of the event at which the first block was entered.
        forward: The indices of the events at which the second and the last block were entered.
        backward: The same for the gradients of the last block's input, and then the second's.
        outputs: The allocations of the second block's results, which the next block frees.
    """

    def __init__(self, blocks: Sequence[nn.Module], recorder: Recorder) -> None:
        self.times = len(blocks) - 2
        self.start: int | None = None
        self.forward: list[int] = []
        self.backward: list[int] = []
        self.outputs: set[int | None] = set()
        self._recorder = recorder
        self._output: Any = None
        self._skips = 0
        blocks[0].register_forward_pre_hook(self._begin)
        for block in (blocks[1], blocks[-1]):
            block.register_forward_pre_hook(self._enter, with_kwargs=True)
        blocks[1].register_forward_hook(self._keep)
        for block in blocks[2:-1]:
            vars(block)["forward"] = self._skip

    def spans(self) -> list[range]:
        """Return the events to repeat: none for blocks that never ran, as in a vision tower."""
        if not self.forward and not self._skips:
            return []
        if len(self.forward) != 2 or len(self.backward) == 1 or self._skips != self.times - 1:
            raise NotRepeatable
        return [range(*marks) for marks in (self.forward, self.backward) if marks]

    def _begin(self, block: nn.Module, args: Any) -> None:
        self.start = len(self._recorder.events) if self.start is None else self.start

    def _enter(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if len(self.forward) < 2:  # Checkpointing calls a block again.
            self._output = None
            self.forward.append(len(self._recorder.events))
            hidden = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
            if hidden.requires_grad:
                hidden.register_hook(self._leave)

    def _leave(self, grad: Tensor) -> None:
        self.backward.append(len(self._recorder.events))

    def _keep(self, block: nn.Module, args: Any, output: Any) -> None:
        if len(self.forward) == 1:
            self._output = output
            tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            self.outputs = {self._recorder.allocation_of(tensor) for tensor in tensors}

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        self._skips += 1
        return self._output


def skip_repeated_blocks(model: nn.Module, recorder: Recorder) -> list[Repeat]:
    """Shorten each sequence of four or more identical blocks in ``model``, which must be a copy."""
    runs = (
        list(run) for stack in block_lists(model) for _, run in itertools.groupby(stack, _signature)
    )
    return [Repeat(blocks, recorder) for blocks in runs if len(blocks) > 3]


def block_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    """Yield the outermost lists of modules: the blocks of a transformer."""
    if isinstance(module, nn.ModuleList):
        yield module
    else:
        for child in module.children():
            yield from block_lists(child)


def expand(
    events: Sequence[Event], repeats: Sequence[Repeat], mark: int
) -> tuple[NDArray[np.float64], int]:
    """Return the live bytes ``[moments, kinds]`` of the whole model, and the moment of ``mark``."""
    changes = np.zeros((len(events), len(KINDS)))
    for index, event in enumerate(events):
        changes[index, event.kind] = event.size
    left = changes.sum(0)
    times: dict[range, int] = {}
    for repeat in repeats:
        spans = repeat.spans()
        times.update(dict.fromkeys(spans, repeat.times))
        for index, event in enumerate(events if spans else ()):
            if event.allocation is None:
                continue
            span = next((span for span in spans if index in span), None)
            if (
                span is None
                and event.allocation in spans[0]
                and event.allocation not in repeat.outputs
            ):
                changes[index] *= repeat.times  # Freed later, as autocast's casts are.
            elif span is not None and event.allocation < (repeat.start or 0):
                changes[span.stop] += changes[index]  # Shared, as a mask is, and so freed once.
                changes[index] = 0
    order = list(range(len(events)))
    for span in sorted(times, key=lambda span: -span.start):
        order[span.start : span.stop] = list(span) * times[span]
    live = changes[order].cumsum(0)
    if np.delete(live[-1] - left, GRADIENTS).any():
        raise NotRepeatable
    return live, order.index(mark)


def _signature(block: nn.Module) -> object:
    tensors = tuple(
        (name, p.shape, p.dtype, p.requires_grad) for name, p in block.named_parameters()
    )
    return type(block), tensors
