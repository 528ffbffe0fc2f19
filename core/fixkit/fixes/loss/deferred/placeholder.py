"""A tensor with a shape, strides and a place in autograd, whose storage is an expression."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fixkit.fixes.loss.chunked.linear import version_of
from fixkit.fixes.loss.deferred.nodes import Call, Node, Rows, detached
from fixkit.fixes.loss.deferred.regions import checkpoint_region
from fixkit.fixes.loss.deferred.source import Source
from fixkit.fixes.loss.deferred.witness import Witness

PlaceholderT = TypeVar("PlaceholderT", bound="Placeholder")


@dataclass(eq=False)
class Storage:
    """A contiguous ``[count, width]`` matrix that a placeholder and its views share.

    Attributes:
        node: Its expression; None once ``value`` has taken over.
        value: Its real values, flat, once something has needed them.
        former: Gives the expression after that, while a pending backward pass still holds it.
        region: The run of a checkpointed function that made it, if any.
        writes: How many in-place operations were recorded.
    """

    node: Node | None
    count: int
    width: int
    chunk: int
    witness: Witness
    value: Tensor | None = None
    former: Callable[[], Node | None] = lambda: None
    region: object = field(default_factory=checkpoint_region)
    writes: int = 0

    @staticmethod
    def of_head(node: Node, source: Source) -> Storage:
        """Return the storage of a head's own logits."""
        return Storage(node, source.tokens, source.width, source.chunk, source.witness)

    def derived(self, node: Node, count: int, width: int) -> Storage:
        """Return a storage for a result of this one."""
        return Storage(node, count, width, self.chunk, self.witness)


class Placeholder(Tensor):
    """A view of a ``Storage``. Its strides say which rows and columns it shows.

    Attributes:
        cell: The storage.
        tracked: Whether the expression also tells the whole story of this tensor's gradient.
        twin: If this is an untracked copy of a tracked tensor, that tensor's expression.
    """

    cell: Storage
    tracked: bool
    twin: Node | None

    @classmethod
    def make(
        cls: type[PlaceholderT], cell: Storage, like: Tensor, device: torch.device, *, tracked: bool
    ) -> PlaceholderT:
        """Return a placeholder with the geometry and dtype of the meta tensor ``like``."""
        made: PlaceholderT = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=device,
        )
        made.cell, made.tracked, made.twin = cell, tracked, None
        return made

    def as_meta(self) -> Tensor:
        """Return a meta tensor with this one's geometry."""
        storage = torch.empty(self.cell.count * self.cell.width, dtype=self.dtype, device="meta")
        return storage.as_strided(self.shape, self.stride(), self.storage_offset())

    def vocabulary_axis(self) -> int | None:
        """Return the axis that runs along a row, if the others step through whole rows."""
        width = self.cell.width
        across = [d for d in range(self.dim()) if self.shape[d] > 1 and self.stride(d) % width]
        if len(across) != 1 or self.stride(across[0]) != 1 or self.numel() == 0:
            return None
        fits = self.storage_offset() % width + self.shape[across[0]] <= width
        return across[0] if fits else None

    def row_numbers(self, axis: int) -> Tensor:
        """Return the storage's row for each position, with ``axis`` reduced to size one."""
        width = self.cell.width
        shape = [1 if d == axis else size for d, size in enumerate(self.shape)]
        strides = [stride // width for stride in self.stride()]
        numbers = torch.arange(self.cell.count, device=self.device)
        return numbers.as_strided(shape, strides, self.storage_offset() // width)

    def covers_storage(self) -> bool:
        """Whether this tensor is the whole storage, in order, with rows along its last axis."""
        cell = self.cell
        whole = self.numel() == cell.count * cell.width and self.is_contiguous()
        return whole and self.shape[-1] == cell.width

    def expression(self) -> Node | None:
        """Return the storage's expression as this tensor sees it, in the present grad mode.

        None if the values are real, or if the gradient passes through code that is not in the
        record, such as a custom ``autograd.Function``.
        """
        node = self.cell.node
        if node is None:
            return None
        if not (self.requires_grad and torch.is_grad_enabled()):
            return detached(node)
        if version_of(self) != self.cell.writes:
            return None
        if isinstance(self.grad_fn, BackwardCFunction):
            function = type(self.grad_fn).__name__
            # DDP copies a model's outputs in a function that leaves their gradients as they are.
            if function == "_DDPSinkBackward" and self.twin is not None and not self.cell.writes:
                self.cell.node, self.tracked, self.twin = self.twin, True, None
            elif function not in ("_DDPSinkBackward", "_DeferredHeadBackward"):
                return None
        return self.cell.node if self.tracked else None

    def matrix(self, axis: int, rows: Tensor | None = None) -> Node | None:
        """Return the expression of this tensor's columns, for its own rows or for ``rows``."""
        node = self.expression()
        if node is None:
            return None
        if rows is not None or not self.covers_storage():
            node = Rows(node, (self.row_numbers(axis) if rows is None else rows).reshape(-1))
        start, width = self.storage_offset() % self.cell.width, self.shape[axis]
        if width != self.cell.width:
            node = Call(torch.ops.aten.slice.Tensor, [node, 1, start, start + width], live=True)
        return node
