"""Runs a function of the rows of deferred logits in chunks, with the gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.autograd import run_job
from fixkit.fixes.loss.chunked.fused import TorchStep, fastest
from fixkit.fixes.loss.chunked.linear import Head
from fixkit.fixes.loss.deferred.nodes import Logits, Node, Operand
from fixkit.fixes.loss.deferred.placeholder import Placeholder
from fixkit.fixes.loss.deferred.program import ProgramStep, RowFunction, resolve
from fixkit.fixes.loss.deferred.source import Source
from fixkit.fixes.loss.deferred.values import real
from fixkit.fixes.loss.job import Job

Tuned = tuple[Sequence[Head], TorchStep]


@dataclass
class Matrix:
    """Deferred logits seen as ``[count, width]``, whatever the position of their vocabulary axis.

    Attributes:
        recorded: The expression as it was noted.
        resolved: The same, ready to run or to match against known forms.
    """

    tensor: Placeholder
    axis: int
    recorded: Node
    resolved: Node

    @staticmethod
    def of(tensor: object) -> Matrix | None:
        """Return None unless ``tensor`` is deferred, and can be reduced without its values."""
        if not isinstance(tensor, Placeholder) or (axis := tensor.vocabulary_axis()) is None:
            return None
        node = tensor.matrix(axis)
        if node is None:
            return None
        if any(isinstance(part, Operand) and part.stale for part in node.walk(live_only=True)):
            return None
        return Matrix(tensor, axis, node, resolve(node))

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.tensor.shape[self.axis]

    @property
    def leading(self) -> torch.Size:
        """The tensor's shape without its vocabulary axis."""
        return torch.Size(size for d, size in enumerate(self.tensor.shape) if d != self.axis)

    def is_axis(self, dim: object) -> bool:
        """Whether ``dim`` names the vocabulary axis."""
        return isinstance(dim, int) and dim in (self.axis, self.axis - self.tensor.dim())

    def is_most_of_a_row(self, count: int) -> bool:
        """Whether a result of ``count`` entries a row is too large to gain from chunks."""
        return count > 1 and 4 * count > self.width

    def make_repeatable(self) -> None:
        """Call before handing out entries, which code may compare with these logits."""
        for node in self.recorded.walk():
            if isinstance(node, Logits):
                node.source.repeatable = True

    def sample(self) -> Tensor:
        """Return a real ``[1, 1]`` tensor, on which torch shows the dtype that it would give."""
        return torch.zeros(1, 1, dtype=self.tensor.dtype, device=self.tensor.device)

    def restore(self, rows: Tensor) -> Tensor:
        """Turn ``[count, k]`` into the tensor's shape, with ``k`` in place of the vocabulary."""
        return rows.view(*self.leading, rows.shape[1]).movedim(-1, self.axis).contiguous()

    def run(
        self,
        function: RowFunction,
        *,
        tuned: Tuned | None = None,
        kept: Tensor | None = None,
        total: bool = False,
        factor: Tensor | None = None,
        differentiable: bool = True,
    ) -> tuple[Tensor, ...]:
        """Apply ``function``, or the equal ``tuned`` step, to the rows. See ``run_job``."""
        cell, count = self.tensor.cell, self.leading.numel()
        if tuned is None:
            step = ProgramStep(self.resolved, function)
            job = Job(step.heads, step, count, cell.chunk, kept)
        else:
            fast = fastest(tuned[1], tuned[0], cell.witness.notify)
            job = Job(tuned[0], fast, count, cell.chunk, kept)
        if differentiable and self.recorded.live:
            # The copy is free, and pins the values and the history against later writes.
            anchor = self.tensor.movedim(self.axis, -1).clone()
            assert isinstance(anchor, Placeholder)
            detour = _FullLogits(anchor, self.recorded, function, kept)
            results = run_job(job, total=total, factor=factor, detour=detour)
        else:
            with torch.no_grad():
                results = run_job(job, total=total, factor=factor)
        for head in job.heads:
            assert isinstance(head.linear, Source)
            head.linear.witness.chunked(head.linear.tokens, head.linear.width, cell.chunk)
        return results


@dataclass
class _FullLogits:
    anchor: Placeholder
    node: Node
    function: RowFunction
    kept: Tensor | None

    def is_needed(self) -> bool:
        return any(node.watched for node in self.node.walk(live_only=True))

    def gradient(self, upstream: Tensor) -> Tensor:
        ids = slice(None) if self.kept is None else self.kept
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            values = real(self.anchor, "A gradient of the logits, or of a gradient,")
            result = self.function(values.reshape(-1, values.shape[-1])[ids], ids)[0]
        upstream = upstream[ids].to(result.dtype)
        return torch.autograd.grad(result, values, upstream, create_graph=second_order)[0]
