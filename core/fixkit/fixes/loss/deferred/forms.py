"""Recognises the expressions that have a tuned row step."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.divergence import DivergenceStep
from fixkit.fixes.loss.chunked.linear import Head
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.deferred.nodes import Call, Logits, Node, Operand
from fixkit.fixes.loss.deferred.program import Leaf


@dataclass(frozen=True)
class Scores:
    """A head's logits after nothing but scaling, a soft cap, a widening cast or a cut."""

    head: Head
    transform: Transform


@dataclass(frozen=True)
class Divergence:
    """The terms of a KL divergence, each row times its entry of ``weights``."""

    heads: tuple[Head, Head]
    step: DivergenceStep
    weights: Tensor | None = None


def match_scores(node: Node) -> Scores | None:
    """Match a resolved expression as ``Scores``."""
    if isinstance(node, Leaf) and isinstance(node.origin, Logits):
        source = node.origin.source
        return Scores(Head(source, source.width, node.rows, node.live), Transform())
    if (
        not isinstance(node, Call)
        or len(node.children) != 1
        or node.args[0] is not node.children[0]
    ):
        return None
    inner = match_scores(node.children[0])
    if inner is None:
        return None
    head, transform = dataclasses.replace(inner.head, learns=node.live), inner.transform
    if _keeps_values(node, head.linear.dtype):
        return Scores(head, transform)
    if node.name == "slice" and node.args[2] == 0:
        return Scores(dataclasses.replace(head, width=node.args[3]), transform)
    if node.name == "tanh" and transform.cap is None:
        return Scores(head, Transform(transform.inner, 1.0))
    if node.name in ("mul", "div") and not node.kwargs and node.args[1]:
        number = node.args[1]
        return Scores(head, transform.times(number if node.name == "mul" else 1 / number))
    return None


def match_log_softmax(node: Node) -> Scores | None:
    """Match ``log_softmax(scores)``."""
    return _match_normalized(node, "_log_softmax")


def match_divergence(node: Node) -> Divergence | None:
    """Match what ``F.kl_div(reduction="none")`` records, times any masks over the rows."""
    if not isinstance(node, Call) or len(node.children) != 2 or node.kwargs:
        return None
    left, right = node.children
    if node.name == "sub":  # xlogy(p, p) - p * log_q
        if not (_is(left, "xlogy") and _is(right, "mul")):
            return None
        target = left.children[0]
        if left.children[1] is not target or right.children[0] is not target:
            return None
        return _pair(right.children[1], _match_normalized(target, "_softmax"))
    if node.name != "mul":
        return None
    if isinstance(left, Call) and left.name == "exp" and _is(right, "sub"):
        # exp(log_p) * (log_p - log_q)
        if right.children[0] is not left.children[0]:
            return None
        return _pair(right.children[1], match_log_softmax(left.children[0]))
    for terms, mask in ((left, right), (right, left)):
        weights = _row_weights(mask)
        if weights is not None and (inner := match_divergence(terms)) is not None:
            both = weights if inner.weights is None else weights * inner.weights
            return dataclasses.replace(inner, weights=both)
    return None


def _pair(log_q: Node, teacher: Scores | None) -> Divergence | None:
    student = match_log_softmax(log_q)
    if student is None or teacher is None or teacher.head.learns:
        return None
    step = DivergenceStep(student.transform, teacher.transform)
    return Divergence((student.head, teacher.head), step)


def _match_normalized(node: Node, name: str) -> Scores | None:
    live = node.live
    while isinstance(node, Call) and _keeps_values(node, torch.float32):
        node = node.children[0]
    if not isinstance(node, Call) or node.name != name:
        return None
    scores = match_scores(node.children[0])
    if scores is None:
        return None
    return dataclasses.replace(scores, head=dataclasses.replace(scores.head, learns=live))


def _keeps_values(node: Call, dtype: torch.dtype) -> bool:
    """Whether ``node`` is a copy, or a cast that a step working in fp32 or wider makes anyway."""
    if node.name == "_to_copy":
        return node.kwargs.get("dtype") in (None, torch.promote_types(dtype, torch.float32))
    return node.name in ("clone", "detach")


def _is(node: Node, name: str) -> bool:
    return (
        isinstance(node, Call) and node.name == name and len(node.children) == 2 and not node.kwargs
    )


def _row_weights(node: Node) -> Tensor | None:
    if not (isinstance(node, Leaf) and isinstance(node.origin, Operand)) or node.live:
        return None
    values = node.origin.values
    if values.dim() != 2 or values.shape[1] != 1 or len(values) == 1:
        return None
    return values[:, 0] if node.rows is None else values[node.rows, 0]
