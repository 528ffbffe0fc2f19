"""The recorded operations on logits, as a graph, and its evaluation on a chunk of tokens.

Each node stands for a ``[tokens, width]`` matrix.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import HeadSlice
from fixkit.fixes.loss.chunked.loop import ChunkOp
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.deferred.head import SavedHead
from fixkit.fixes.loss.torch_utils import at_least_fp32, version_of, without_autocast


class Node:
    """A matrix that can be computed for any of its tokens.

    Attributes:
        requires_grad: Whether a gradient flows back from this node.
        observers: For each hook, ``retain_grad`` or ``autograd.grad``, a function that tells
            whether it wants that gradient.
    """

    def __init__(self, children: Sequence[Node], *, requires_grad: bool) -> None:
        self.children = children
        self.requires_grad = requires_grad
        self.observers: list[Callable[[], bool]] = []
        self.depth: int = 1 + max((child.depth for child in children), default=0)

    @property
    def grad_is_observed(self) -> bool:
        """Whether this node's gradient must be computed in full."""
        return any(wants_it() for wants_it in self.observers)

    def walk(self, *, requiring_grad: bool = False) -> Iterator[Node]:
        """Yield this node and all below it once each, or only those that its gradient reaches."""
        seen: set[Node] = set()
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            if node not in seen and (node.requires_grad or not requiring_grad):
                seen.add(node)
                yield node
                stack.extend(node.children)

    def saved_heads(self) -> list[SavedHead]:
        """Return the calls of heads that this node reads."""
        return [node.saved_head for node in self.walk() if isinstance(node, Logits)]


class Logits(Node):
    """The output of a head."""

    def __init__(self, saved_head: SavedHead) -> None:
        super().__init__((), requires_grad=any(t is not None for t in saved_head.differentiable))
        self.saved_head = saved_head


class Operand(Node):
    """An ordinary tensor that was combined with logits, copied so that later writes do not count.

    Attributes:
        values: ``[tokens, width]``, where either size may be 1 and broadcast, or a scalar.
        differentiable: The original tensor, if it requires a gradient.
        unflatten: Gives a gradient of ``values`` the shape of that tensor.
    """

    def __init__(
        self, values: Tensor, differentiable: Tensor | None, unflatten: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__((), requires_grad=differentiable is not None)
        self.values = values
        self.differentiable = differentiable
        self.unflatten = unflatten
        self._version = None if differentiable is None else version_of(differentiable)

    @property
    def stale(self) -> bool:
        """Whether a later write has given the original tensor another history in autograd."""
        return self.differentiable is not None and version_of(self.differentiable) != self._version


class SelectTokens(Node):
    """Tokens of another node, in any order and with repeats."""

    def __init__(self, child: Node, positions: Tensor) -> None:
        super().__init__((child,), requires_grad=child.requires_grad)
        self.positions = positions


class Concatenate(Node):
    """The tokens of several nodes, one node after another. Each has its entry of ``sizes``."""

    def __init__(self, children: Sequence[Node], sizes: Sequence[int]) -> None:
        super().__init__(children, requires_grad=any(child.requires_grad for child in children))
        self.sizes = sizes


class Call(Node):
    """An ATen operation that treats each token on its own. Some of its arguments are nodes."""

    def __init__(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        requires_grad: bool,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs or {}
        children = [arg for arg in (*args, *self.kwargs.values()) if isinstance(arg, Node)]
        super().__init__(
            children, requires_grad=requires_grad and any(child.requires_grad for child in children)
        )

    @property
    def name(self) -> str:
        """The operation's name, the same for its in-place form."""
        return str(self.op.overloadpacket.__name__).rstrip("_")

    def arguments(self, convert: Callable[[Node], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments, with ``convert`` applied to those that are nodes."""

        def one(arg: Any) -> Any:
            return convert(arg) if isinstance(arg, Node) else arg

        return [one(arg) for arg in self.args], {k: one(arg) for k, arg in self.kwargs.items()}


def detached(node: Node) -> Node:
    """Return ``node`` cut off from its gradient, as ``Tensor.detach`` does."""
    if not node.requires_grad:
        return node
    return Call(torch.ops.aten.detach.default, [node], requires_grad=False)


TokenFunction = Callable[[Tensor, Positions], Sequence[Tensor]]
"""Maps ``[tokens, width]`` values, and those tokens' positions, to ``[tokens, ...]`` results."""


class Leaf(Node):
    """Logits or an operand, with the position in it that each token of the result reads."""

    def __init__(self, input: Logits | Operand, positions: Tensor | None) -> None:
        super().__init__((), requires_grad=input.requires_grad)
        self.input = input
        self.positions = positions


class Choice(Node):
    """A resolved ``Concatenate``: each token reads the child that ``source`` gives for it."""

    def __init__(self, children: Sequence[Node], source: Tensor) -> None:
        super().__init__(children, requires_grad=any(child.requires_grad for child in children))
        self.source = source


def resolve(root: Node) -> Node:
    """Push token selection down to the leaves, and merge equal parts so that they run once."""
    selections: list[Tensor] = []
    done: dict[tuple[Node, int], Node] = {}

    def canonical(positions: Tensor) -> Tensor:
        for known in selections:
            if known.device == positions.device and torch.equal(known, positions):
                return known
        selections.append(positions)
        return positions

    def choose(node: Concatenate, positions: Tensor) -> Node:
        ends = torch.tensor(list(itertools.accumulate(node.sizes)), device=positions.device)
        used, source = torch.bucketize(positions.contiguous(), ends, right=True).unique(
            return_inverse=True
        )
        children = []
        for index in used.tolist():
            size = node.sizes[index]
            own = (positions - sum(node.sizes[:index])).clamp(0, size - 1)
            is_whole = torch.equal(own, torch.arange(size, device=own.device))
            children.append(visit(node.children[index], None if is_whole else canonical(own)))
        return children[0] if len(children) == 1 else Choice(children, source)

    def visit(node: Node, positions: Tensor | None) -> Node:
        key = (node, id(positions))
        if key not in done:
            if isinstance(node, SelectTokens):
                chosen = node.positions if positions is None else node.positions[positions]
                done[key] = visit(node.children[0], canonical(chosen))
            elif isinstance(node, Concatenate):
                assert positions is not None  # It is always recorded under a selection.
                done[key] = choose(node, positions)
            elif isinstance(node, Call):
                args, kwargs = node.arguments(lambda child: visit(child, positions))
                done[key] = Call(node.op, args, kwargs, requires_grad=node.requires_grad)
            else:
                assert isinstance(node, Logits | Operand)
                done[key] = Leaf(node, positions)
        return done[key]

    try:
        return visit(root, None)
    finally:
        done.clear()  # ``visit`` refers to itself; the saved heads must not wait for the GC.


def pieces(root: Node, kept: Tensor | None) -> list[tuple[Node, Tensor | None]]:
    """Split a resolved expression into ones with no ``Choice``, each with its tokens of ``kept``.

    One chunk loop projects every head that it reads for every token, so each piece gets its own.
    """
    choice = next((node for node in root.walk() if isinstance(node, Choice)), None)
    if choice is None:
        return [(root, kept)]
    if kept is None:
        kept = torch.arange(len(choice.source), device=choice.source.device)
    source = choice.source[kept]
    return [
        piece
        for index in source.unique().tolist() or [0]
        for piece in pieces(_replace(root, {choice: choice.children[index]}), kept[source == index])
    ]


def _replace(node: Node, done: dict[Node, Node]) -> Node:
    """Return a resolved expression with the keys of ``done`` replaced by its values."""
    if node not in done:
        if isinstance(node, Call):
            args, kwargs = node.arguments(lambda child: _replace(child, done))
            done[node] = Call(node.op, args, kwargs, requires_grad=node.requires_grad)
        elif isinstance(node, Choice):
            done[node] = Choice([_replace(child, done) for child in node.children], node.source)
    return done.get(node, node)


class ExpressionOp(ChunkOp):
    """Runs a resolved expression and then ``function`` on a chunk, differentiated by autograd."""

    def __init__(self, root: Node, function: TokenFunction) -> None:
        self._root = root
        self._function = function
        with_grad = set(root.walk(requiring_grad=True))
        self.heads: list[HeadSlice] = []
        self._logits: list[Leaf] = []
        self._operands: list[tuple[Leaf, Operand]] = []
        self._with_grad = with_grad
        for leaf in root.walk():
            if isinstance(leaf, Leaf) and isinstance(leaf.input, Logits):
                saved_head = leaf.input.saved_head
                self.heads.append(
                    HeadSlice(saved_head, saved_head.width, leaf.positions, leaf in with_grad)
                )
                self._logits.append(leaf)
            elif isinstance(leaf, Leaf) and isinstance(leaf.input, Operand):
                self._operands.append((leaf, leaf.input))
        self._grad_operands = [pair for pair in self._operands if pair[0] in with_grad]
        self.extra_inputs = [
            operand.differentiable
            for _, operand in self._grad_operands
            if operand.differentiable is not None
        ]
        self._grads: dict[Leaf, Tensor] = {}

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        known: dict[Node, Tensor] = dict(zip(self._logits, logits, strict=True))
        for leaf, operand in self._operands:
            index = _operand_index(leaf, operand, positions)
            known[leaf] = operand.values if index is None else operand.values[index]
        if grad_output is None:
            return self._function(_evaluate(self._root, known), positions)

        inputs = {
            leaf: value.detach().requires_grad_()
            for leaf, value in known.items()
            if leaf in self._with_grad
        }
        with torch.enable_grad():
            results = self._function(_evaluate(self._root, {**known, **inputs}), positions)
        found = torch.autograd.grad(
            results[0],
            list(inputs.values()),
            grad_output.to(results[0].dtype),
            materialize_grads=True,
        )
        grads = dict(zip(inputs, found, strict=True))
        results = [result.detach().clone() for result in results]
        for leaf, operand in self._grad_operands:
            self._accumulate(leaf, operand, positions, grads[leaf])
        for leaf, buffer in zip(self._logits, logits, strict=True):
            if leaf in grads:
                buffer.copy_(grads[leaf])
        return results

    def take_extra_grads(self) -> list[Tensor | None]:
        grads, self._grads = self._grads, {}
        return [
            operand.unflatten(grads[leaf] if leaf in grads else torch.zeros_like(operand.values))
            for leaf, operand in self._grad_operands
        ]

    def _accumulate(self, leaf: Leaf, operand: Operand, positions: Positions, grad: Tensor) -> None:
        if leaf not in self._grads:
            self._grads[leaf] = torch.zeros_like(operand.values, dtype=at_least_fp32(grad.dtype))
        total, index = self._grads[leaf], _operand_index(leaf, operand, positions)
        if isinstance(index, Tensor):
            total.index_add_(0, index, grad.to(total.dtype))
        else:
            (total if index is None else total[index]).add_(grad)


def evaluate_whole(root: Node) -> Tensor:
    """Return the values of a recorded expression, computed as they would be without fixkit."""
    known: dict[Node, Tensor] = {}
    nodes = sorted(root.walk(), key=lambda node: node.depth)
    device = next(node.saved_head.device for node in nodes if isinstance(node, Logits))
    with torch.no_grad(), without_autocast(device):
        for node in nodes:
            if isinstance(node, Logits):
                known[node] = torch.nn.functional.linear(*node.saved_head.values())
            elif isinstance(node, Operand):
                known[node] = node.values
            elif isinstance(node, SelectTokens):
                known[node] = known[node.children[0]][node.positions]
            elif isinstance(node, Concatenate):
                known[node] = torch.cat([known[child] for child in node.children])
            else:
                _evaluate(node, known)
        return known[root].contiguous()


def _operand_index(leaf: Leaf, operand: Operand, positions: Positions) -> Positions | None:
    if operand.values.dim() == 0 or len(operand.values) == 1:
        return None
    return positions if leaf.positions is None else leaf.positions[positions]


def _evaluate(node: Node, known: dict[Node, Tensor]) -> Tensor:
    if node not in known:
        assert isinstance(node, Call)
        args, kwargs = node.arguments(lambda child: _evaluate(child, known))
        if node.op._schema.is_mutable:
            args[0] = args[0].clone()
        known[node] = node.op(*args, **kwargs)
    return known[node]
