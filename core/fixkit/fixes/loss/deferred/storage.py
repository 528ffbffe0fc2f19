"""The ``[tokens, width]`` matrix behind deferred logits: an expression, until it is needed."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint

from fixkit.errors import FixkitError
from fixkit.fixes.loss.chunked.loop import ChunkLoop
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.deferred.expression import (
    ExpressionOp,
    Logits,
    Node,
    SelectTokens,
    evaluate_whole,
    pieces,
    resolve,
)
from fixkit.fixes.loss.deferred.reporting import HeadReporter
from fixkit.fixes.loss.deferred.small_views import TokenBlock

T = TypeVar("T")

_LEAST_CHUNK = 128  # With fewer tokens, a matmul waits for the weight to be read.

_alive: set[weakref.ref[LazyStorage]] = set()


def with_fallback(reporter: HeadReporter, ours: Callable[[], T], usual: Callable[[], T]) -> T:
    """Return ``ours()``, or ``usual()`` with a warning if that fails.

    If both fail, the error was the caller's, and it gets torch's own.
    """
    try:
        return ours()
    except FixkitError:
        raise
    except Exception as error:
        if type(error).__module__ == checkpoint.__name__:  # It ends a recomputation early.
            raise
        fault = error
    try:
        result = usual()
        reporter.fault(fault)
    finally:
        del fault  # Its traceback holds this frame, and the logits with it.
    return result


def checkpoint_region() -> object | None:
    """Return an object that identifies the innermost run of a checkpointed function, if any.

    Such a function runs twice, and must save the same tensors both times. Deferred logits that it
    makes itself are new in each run. Ones from outside might be chunked in the first run and
    materialized by the second, which would pair the wrong tensors, so they are materialized first.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(checkpoint):
        frame = frame.f_back
    # A frame's id is reused, and a frame cannot be weakly referenced; its locals die with it.
    return None if frame is None else frame.f_locals.setdefault("_fixkit_region", object())


def lazy_storages() -> list[LazyStorage]:
    """Return every storage that is alive and not materialized."""
    storages = (ref() for ref in list(_alive))
    return [one for one in storages if one is not None and one.node is not None]


@dataclass(eq=False)
class LazyStorage:
    """A contiguous ``[num_tokens, width]`` matrix that a placeholder and its views share.

    Attributes:
        node: Its expression; None once it is materialized.
        value: Its values, flat, once it is materialized.
        former_node: A weak reference to ``node`` from then on. A pending backward pass holds it.
        region: The run of a checkpointed function that made it, if any.
        writes: How many in-place operations were recorded.
        blocks: The tokens that small views show. No two blocks overlap.
        blocks_made: How many blocks there have been.
        is_in_loss: Whether it belongs to a chunked loss whose backward pass is still to come.
    """

    node: Node | None
    num_tokens: int
    width: int
    dtype: torch.dtype
    device: torch.device
    chunk_size: int
    reporter: HeadReporter
    value: Tensor | None = None
    former_node: Callable[[], Node | None] = lambda: None
    region: object = field(default_factory=checkpoint_region)
    writes: int = 0
    blocks: list[TokenBlock] = field(default_factory=list)
    blocks_made: int = 0
    is_in_loss: bool = False

    def __post_init__(self) -> None:
        _alive.add(weakref.ref(self, _alive.discard))

    @property
    def nbytes(self) -> int:
        """The size of the values."""
        return self.num_tokens * self.width * self.dtype.itemsize

    @property
    def head_device(self) -> torch.device:
        """Where the expression runs. Logits may have been moved from there to ``device``."""
        return self.device if self.node is None else self.node.saved_heads()[0].device

    def derived(
        self, node: Node, like: Tensor, width: int, device: torch.device | None = None
    ) -> LazyStorage:
        """Return a storage for a result of this one, with the size and dtype of ``like``."""
        num_tokens, device = like.numel() // width, device or self.device
        return LazyStorage(
            node, num_tokens, width, like.dtype, device, self.chunk_size, self.reporter
        )

    def materialize(self, operation: str) -> Tensor:
        """Compute and keep all values, and return them, flat."""
        if self.value is None:
            assert self.node is not None
            for head in self.node.saved_heads():
                few_tokens = min(head.use.chunk_size, head.use.tokens - 1)
                if self.num_tokens * self.width > few_tokens * head.use.width:
                    head.use.materialized(operation)
                    head.release()
        return self.store()

    def store(self) -> Tensor:
        """``materialize``, without reporting that an operation needed it."""
        if self.value is None:
            assert self.node is not None
            with torch.inference_mode(False):  # The values outlive the mode that asks for them.
                self.value = self.compute(self.node, self.num_tokens, self.width).view(-1)
            self.node, self.former_node = None, weakref.ref(self.node)
        return self.value

    def compute(self, node: Node, num_tokens: int, width: int) -> Tensor:
        """Return the values of an expression, ``[num_tokens, width]``, outside autograd."""
        if isinstance(node, Logits) and not node.saved_head.bitwise_repeatable:
            return evaluate_whole(node).to(self.device)

        # Short chunks add little to the result, which is held in full.
        chunk_size = self.chunk_size
        if not any(head.bitwise_repeatable for head in node.saved_heads()):
            chunk_size = min(chunk_size, max(_LEAST_CHUNK, num_tokens // 16))

        def in_chunks() -> Tensor:
            result = torch.empty(num_tokens, width, dtype=self.dtype, device=self.head_device)

            def write(values: Tensor, positions: Positions) -> Sequence[Tensor]:
                result[positions] = values
                return ()

            for piece, tokens in pieces(resolve(node), None):
                chunk_op = ExpressionOp(piece, write)
                ChunkLoop(chunk_op.heads, chunk_op, num_tokens, chunk_size, tokens).run()
            return result

        return with_fallback(self.reporter, in_chunks, lambda: evaluate_whole(node)).to(self.device)

    def add_block(self, tokens: range) -> TokenBlock:
        """Give real memory to ``tokens``, of which no block may have any."""
        self.blocks.append(TokenBlock(tokens, self._read(tokens)))
        self.blocks_made += 1
        return self.blocks[-1]

    def read_blocks(self) -> None:
        """Call before each use: take over what was written to small views."""
        for block in self.blocks:
            if block.was_written():
                self.materialize("a write to a view")
                self._read(block.tokens).copy_(block.values)
                block.load(self._read(block.tokens))
        # A loop over ``logits[0, t]`` asks for the same block again and again.
        latest = self.blocks[-1:] if self.value is None else []
        self.blocks = [block for block in self.blocks if block.has_views() or block in latest]

    def drop_unused_blocks(self) -> None:
        """Call after ``read_blocks``."""
        self.blocks = [block for block in self.blocks if block.has_views()]

    def write_blocks(self) -> None:
        """Call after each write: show it in small views."""
        self.drop_unused_blocks()
        for block in self.blocks:
            block.load(self._read(block.tokens))

    def _read(self, tokens: range) -> Tensor:
        if self.value is not None:
            return self.value.view(-1, self.width)[tokens.start : tokens.stop : tokens.step]
        assert self.node is not None
        positions = torch.arange(tokens.start, tokens.stop, tokens.step, device=self.head_device)
        return self.compute(SelectTokens(self.node, positions), len(tokens), self.width)
