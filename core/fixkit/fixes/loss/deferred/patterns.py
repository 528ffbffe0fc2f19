"""Matches an expression against the losses that have a fused chunk op."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.kl_div import KLDivOp
from fixkit.fixes.loss.chunked.linear import HeadSlice
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.deferred.expression import Call, Leaf, Logits, Node, Operand


@dataclass(frozen=True)
class ScaledLogits:
    """A head's logits after nothing but scaling, a soft cap, an upcast or ``[..., :n]``."""

    head: HeadSlice
    transform: Transform


@dataclass(frozen=True)
class KLDivTerms:
    """The terms of a KL divergence, each token's times its entry of ``weights``."""

    heads: tuple[HeadSlice, HeadSlice]
    chunk_op: KLDivOp
    weights: Tensor | None = None


def match_scaled_logits(node: Node) -> ScaledLogits | None:
    """Match a resolved expression as ``ScaledLogits``."""
    if isinstance(node, Leaf) and isinstance(node.input, Logits):
        saved_head = node.input.saved_head
        return ScaledLogits(
            HeadSlice(saved_head, saved_head.width, node.positions, node.requires_grad), Transform()
        )
    if (
        not isinstance(node, Call)
        or len(node.children) != 1
        or node.args[0] is not node.children[0]
    ):
        return None
    inner = match_scaled_logits(node.children[0])
    if inner is None:
        return None
    head = dataclasses.replace(inner.head, requires_grad=node.requires_grad)
    transform = inner.transform
    if _keeps_values(node, head.linear.dtype):
        return ScaledLogits(head, transform)
    if node.name == "slice" and node.args[2] == 0:
        return ScaledLogits(dataclasses.replace(head, width=node.args[3]), transform)
    if node.name == "tanh" and transform.cap is None:
        return ScaledLogits(head, Transform(transform.inner, 1.0))
    if node.name in ("mul", "div") and not node.kwargs and node.args[1]:
        number = node.args[1]
        return ScaledLogits(head, transform.times(number if node.name == "mul" else 1 / number))
    return None


def match_log_softmax(node: Node) -> ScaledLogits | None:
    """Match ``log_softmax(scaled_logits)``."""
    return _match_normalized(node, "_log_softmax")


def match_kl_div(node: Node) -> KLDivTerms | None:
    """Match what ``F.kl_div(reduction="none")`` records, times any masks over the tokens."""
    if not isinstance(node, Call) or len(node.children) != 2 or node.kwargs:
        return None
    left, right = node.children
    if node.name == "sub":  # xlogy(p, p) - p * log_q
        if not (_is(left, "xlogy") and _is(right, "mul")):
            return None
        p = left.children[0]
        if left.children[1] is not p or right.children[0] is not p:
            return None
        return _kl_div_terms(right.children[1], _match_normalized(p, "_softmax"))
    if node.name != "mul":
        return None
    if isinstance(left, Call) and left.name == "exp" and _is(right, "sub"):
        # exp(log_p) * (log_p - log_q)
        if right.children[0] is not left.children[0]:
            return None
        return _kl_div_terms(right.children[1], match_log_softmax(left.children[0]))
    for terms, mask in ((left, right), (right, left)):
        weights = _token_weights(mask)
        if weights is not None and (inner := match_kl_div(terms)) is not None:
            both = weights if inner.weights is None else weights * inner.weights
            return dataclasses.replace(inner, weights=both)
    return None


def _kl_div_terms(log_q: Node, teacher: ScaledLogits | None) -> KLDivTerms | None:
    student = match_log_softmax(log_q)
    if student is None or teacher is None or teacher.head.requires_grad:
        return None
    chunk_op = KLDivOp(student.transform, teacher.transform)
    return KLDivTerms((student.head, teacher.head), chunk_op)


def _match_normalized(node: Node, name: str) -> ScaledLogits | None:
    requires_grad = node.requires_grad
    while isinstance(node, Call) and _keeps_values(node, torch.float32):
        node = node.children[0]
    if not isinstance(node, Call) or node.name != name:
        return None
    scaled = match_scaled_logits(node.children[0])
    if scaled is None:
        return None
    return dataclasses.replace(
        scaled, head=dataclasses.replace(scaled.head, requires_grad=requires_grad)
    )


def _keeps_values(node: Call, dtype: torch.dtype) -> bool:
    """Whether ``node`` is a copy, or a cast that a fused op in fp32 or wider makes anyway."""
    if node.name == "_to_copy":
        return node.kwargs.get("dtype") in (None, torch.promote_types(dtype, torch.float32))
    return node.name in ("clone", "detach")


def _is(node: Node, name: str) -> bool:
    return (
        isinstance(node, Call) and node.name == name and len(node.children) == 2 and not node.kwargs
    )


def _token_weights(node: Node) -> Tensor | None:
    if not (isinstance(node, Leaf) and isinstance(node.input, Operand)) or node.requires_grad:
        return None
    values = node.input.values
    if values.dim() != 2 or values.shape[1] != 1 or len(values) == 1:
        return None
    return values[:, 0] if node.positions is None else values[node.positions, 0]
