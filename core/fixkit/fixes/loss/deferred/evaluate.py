"""Runs a per-token function of deferred logits in chunks, with its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.backward import BackwardQueue, run_with_autograd
from fixkit.fixes.loss.chunked.linear import HeadSlice, LinearInputs
from fixkit.fixes.loss.chunked.loop import ChunkLoop
from fixkit.fixes.loss.chunked.triton_dispatch import TorchOp, select_op
from fixkit.fixes.loss.deferred.expression import (
    ExpressionOp,
    Logits,
    Node,
    Operand,
    TokenFunction,
    pieces,
    resolve,
)
from fixkit.fixes.loss.deferred.full_gradient import FullGradient
from fixkit.fixes.loss.deferred.head import SavedHead
from fixkit.fixes.loss.deferred.placeholder import Placeholder

FusedLoss = tuple[Sequence[HeadSlice], TorchOp]
"""A loss with a hand-written gradient, and the heads that it reads."""


@dataclass
class LogitsMatrix:
    """Deferred logits seen as ``[tokens, width]``, wherever their vocabulary axis is.

    Attributes:
        recorded: The expression as it was recorded.
        resolved: The same, ready to run or to match against ``patterns``.
    """

    tensor: Placeholder
    axis: int
    recorded: Node
    resolved: Node

    @staticmethod
    def of(tensor: object) -> LogitsMatrix | None:
        """Return None unless ``tensor`` is deferred and can be reduced in chunks."""
        if not isinstance(tensor, Placeholder) or (axis := tensor.vocabulary_axis()) is None:
            return None
        node = tensor.matrix(axis)
        if node is None:
            return None
        if any(isinstance(part, Operand) and part.stale for part in node.walk(requiring_grad=True)):
            return None
        return LogitsMatrix(tensor, axis, node, resolve(node))

    @property
    def width(self) -> int:
        """The size of the vocabulary axis."""
        return self.tensor.shape[self.axis]

    @property
    def leading(self) -> torch.Size:
        """The tensor's shape without its vocabulary axis."""
        return torch.Size(size for d, size in enumerate(self.tensor.shape) if d != self.axis)

    def is_axis(self, dim: object) -> bool:
        """Whether ``dim`` names the vocabulary axis."""
        return isinstance(dim, int) and dim in (self.axis, self.axis - self.tensor.dim())

    def is_too_wide(self, count: int) -> bool:
        """Whether a result of ``count`` entries a token is too large to gain from chunks."""
        return count > 1 and 4 * count > self.width

    def make_repeatable(self) -> None:
        """Call before returning single logits, which code may compare with recomputed ones."""
        for node in self.recorded.walk():
            if isinstance(node, Logits):
                node.saved_head.bitwise_repeatable = True

    def dtype_probe(self) -> Tensor:
        """Return an ordinary ``[1, 1]`` tensor, on which to find an operation's result dtype."""
        return torch.zeros(1, 1, dtype=self.tensor.dtype, device=self.tensor.device)

    def restore(self, results: Tensor) -> Tensor:
        """Turn ``[tokens, k]`` into the tensor's shape, with ``k`` in place of the vocabulary."""
        return results.view(*self.leading, results.shape[1]).movedim(-1, self.axis).contiguous()

    def run(
        self,
        function: TokenFunction,
        *,
        fused: FusedLoss | None = None,
        kept: Tensor | None = None,
        reduce: bool = False,
        factor: Tensor | None = None,
        differentiable: bool = True,
    ) -> tuple[Tensor, ...]:
        """Apply ``function``, or its equivalent ``fused``. See ``run_with_autograd``."""
        parts = pieces(self.resolved, kept)
        if parts[0][0] is not self.resolved:  # Each piece gives zero for the others' tokens.
            each = [
                replace(self, resolved=node).run(
                    function,
                    kept=tokens,
                    reduce=reduce,
                    factor=factor,
                    differentiable=differentiable,
                )
                for node, tokens in parts
            ]
            return tuple(sum(rest, first) for first, *rest in zip(*each, strict=True))
        storage, num_tokens = self.tensor.lazy_storage, self.leading.numel()
        if fused is None:
            chunk_op = ExpressionOp(self.resolved, function)
            loop = ChunkLoop(chunk_op.heads, chunk_op, num_tokens, storage.chunk_size, kept)
        else:
            fused_op = select_op(fused[1], fused[0], storage.reporter.notify)
            loop = ChunkLoop(fused[0], fused_op, num_tokens, storage.chunk_size, kept)
        if differentiable and self.recorded.requires_grad:
            # The clone is only recorded. It shields values and history from later writes.
            logits = self.tensor.movedim(self.axis, -1).clone()
            assert isinstance(logits, Placeholder)
            logits.lazy_storage.is_in_loss = True
            queues: dict[LinearInputs, BackwardQueue] = {
                node.saved_head: node.saved_head.queue
                for node in self.recorded.walk(requiring_grad=True)
                if isinstance(node, Logits)
            }
            full_logits = FullGradient(logits, self.recorded, function, kept)
            results = run_with_autograd(
                loop, reduce=reduce, factor=factor, full_logits=full_logits, queues=queues
            )
        else:
            with torch.no_grad():
                results = run_with_autograd(loop, reduce=reduce, factor=factor)
        _report_chunked(loop.heads, with_grad=results[0].requires_grad)
        return results


def _report_chunked(heads: Sequence[HeadSlice], *, with_grad: bool) -> None:
    uses = [head.linear.use for head in heads if isinstance(head.linear, SavedHead)]
    for use in uses:
        use.chunked()
        if with_grad and use.takes_grad:
            use.teachers += [other for other in uses if not other.takes_grad]
