"""The record of what was done to logits: an expression over ``[rows, width]`` matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.linear import version_of
from fixkit.fixes.loss.deferred.source import Source


class Node:
    """A matrix that can be computed for any of its rows.

    Attributes:
        live: Whether a gradient flows back from this node.
        watched: Whether a hook, ``retain_grad`` or ``autograd.grad`` wants that gradient.
    """

    def __init__(self, children: Sequence[Node], *, live: bool) -> None:
        self.children = children
        self.live = live
        self.watched = False
        self.depth: int = 1 + max((child.depth for child in children), default=0)

    def walk(self, *, live_only: bool = False) -> Iterator[Node]:
        """Yield this node and all below it once each, or only those that its gradient reaches."""
        seen: set[Node] = set()
        stack: list[Node] = [self]
        while stack:
            node = stack.pop()
            if node not in seen and (node.live or not live_only):
                seen.add(node)
                yield node
                stack.extend(node.children)


class Logits(Node):
    """The output of a head."""

    def __init__(self, source: Source) -> None:
        super().__init__((), live=any(target is not None for target in source.targets))
        self.source = source


class Operand(Node):
    """A real tensor that was combined with logits, copied so that later writes do not count.

    Attributes:
        values: ``[rows, width]``, or a scalar. One row serves all.
        target: The tensor that takes the gradient, if any.
        unflatten: Gives a gradient of ``values`` the shape of ``target``.
    """

    def __init__(
        self, values: Tensor, target: Tensor | None, unflatten: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__((), live=target is not None)
        self.values = values
        self.target = target
        self.unflatten = unflatten
        self._version = None if target is None else version_of(target)

    @property
    def stale(self) -> bool:
        """Whether a later write has given ``target`` another history in autograd."""
        return self.target is not None and version_of(self.target) != self._version


class Rows(Node):
    """Rows of another node, in any order and with repeats."""

    def __init__(self, child: Node, rows: Tensor) -> None:
        super().__init__((child,), live=child.live)
        self.rows = rows


class Call(Node):
    """An ATen operation that treats each row on its own. Some of its arguments are nodes."""

    def __init__(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, live: bool
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs or {}
        children = [arg for arg in (*args, *self.kwargs.values()) if isinstance(arg, Node)]
        super().__init__(children, live=live and any(child.live for child in children))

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
    """Return ``node`` with no way back for a gradient."""
    return Call(torch.ops.aten.detach.default, [node], live=False) if node.live else node
