"""Runs any expression on a chunk, and differentiates it there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import Head, Ids, wide
from fixkit.fixes.loss.deferred.nodes import Call, Logits, Node, Operand, Rows
from fixkit.fixes.loss.job import RowStep

RowFunction = Callable[[Tensor, Ids], Sequence[Tensor]]
"""Maps ``[rows, width]`` values, and which rows they are, to results with a row each."""


class Leaf(Node):
    """Logits or an operand, with the row of it that each row of the result reads."""

    def __init__(self, origin: Logits | Operand, rows: Tensor | None) -> None:
        super().__init__((), live=origin.live)
        self.origin = origin
        self.rows = rows


def resolve(root: Node) -> Node:
    """Push the choice of rows down to the leaves. Equal parts become one, and are computed once."""
    choices: list[Tensor] = []
    done: dict[tuple[Node, int], Node] = {}

    def canonical(rows: Tensor) -> Tensor:
        for known in choices:
            if known.device == rows.device and torch.equal(known, rows):
                return known
        choices.append(rows)
        return rows

    def visit(node: Node, rows: Tensor | None) -> Node:
        key = (node, id(rows))
        if key not in done:
            if isinstance(node, Rows):
                chosen = node.rows if rows is None else node.rows[rows]
                done[key] = visit(node.children[0], canonical(chosen))
            elif isinstance(node, Call):
                args, kwargs = node.arguments(lambda child: visit(child, rows))
                done[key] = Call(node.op, args, kwargs, live=node.live)
            else:
                assert isinstance(node, Logits | Operand)
                done[key] = Leaf(node, rows)
        return done[key]

    try:
        return visit(root, None)
    finally:
        done.clear()  # ``visit`` refers to itself; the sources must not wait for the collector.


class ProgramStep(RowStep):
    """A resolved expression followed by a row function, differentiated by autograd."""

    def __init__(self, root: Node, function: RowFunction) -> None:
        self._root = root
        self._function = function
        learning = set(root.walk(live_only=True))
        self.heads: list[Head] = []
        self._logits: list[Leaf] = []
        self._operands: list[tuple[Leaf, Operand]] = []
        self._learning = learning
        for leaf in root.walk():
            if isinstance(leaf, Leaf) and isinstance(leaf.origin, Logits):
                source = leaf.origin.source
                self.heads.append(Head(source, source.width, leaf.rows, leaf in learning))
                self._logits.append(leaf)
            elif isinstance(leaf, Leaf) and isinstance(leaf.origin, Operand):
                self._operands.append((leaf, leaf.origin))
        self._learners = [pair for pair in self._operands if pair[0] in learning]
        self.extras = [
            operand.target for _, operand in self._learners if operand.target is not None
        ]
        self._totals: dict[Leaf, Tensor] = {}

    def __call__(
        self, logits: Sequence[Tensor], ids: Ids, upstream: Tensor | None
    ) -> Sequence[Tensor]:
        known: dict[Node, Tensor] = dict(zip(self._logits, logits, strict=True))
        for leaf, operand in self._operands:
            rows = _rows_of(leaf, operand, ids)
            known[leaf] = operand.values if rows is None else operand.values[rows]
        if upstream is None:
            return self._function(_evaluate(self._root, known), ids)

        inputs = {
            leaf: value.detach().requires_grad_()
            for leaf, value in known.items()
            if leaf in self._learning
        }
        with torch.enable_grad():
            results = self._function(_evaluate(self._root, {**known, **inputs}), ids)
        found = torch.autograd.grad(
            results[0], list(inputs.values()), upstream.to(results[0].dtype), materialize_grads=True
        )
        grads = dict(zip(inputs, found, strict=True))
        results = [result.detach().clone() for result in results]
        for leaf, operand in self._learners:
            self._add(leaf, operand, ids, grads[leaf])
        for leaf, buffer in zip(self._logits, logits, strict=True):
            if leaf in grads:
                buffer.copy_(grads[leaf])
        return results

    def take_extra_grads(self) -> list[Tensor | None]:
        totals, self._totals = self._totals, {}
        return [
            operand.unflatten(totals[leaf] if leaf in totals else torch.zeros_like(operand.values))
            for leaf, operand in self._learners
        ]

    def _add(self, leaf: Leaf, operand: Operand, ids: Ids, grad: Tensor) -> None:
        if leaf not in self._totals:
            self._totals[leaf] = torch.zeros_like(operand.values, dtype=wide(grad.dtype))
        total, rows = self._totals[leaf], _rows_of(leaf, operand, ids)
        if isinstance(rows, Tensor):
            total.index_add_(0, rows, grad.to(total.dtype))
        else:
            (total if rows is None else total[rows]).add_(grad)


def _rows_of(leaf: Leaf, operand: Operand, ids: Ids) -> Ids | None:
    if operand.values.dim() == 0 or len(operand.values) == 1:
        return None
    return ids if leaf.rows is None else leaf.rows[ids]


def _evaluate(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node not in known:
        assert isinstance(node, Call)
        args, kwargs = node.arguments(lambda child: _evaluate(child, known))
        if node.op._schema.is_mutable:
            args[0] = args[0].clone()
        known[node] = node.op(*args, **kwargs)
    return known[node]
