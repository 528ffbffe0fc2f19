"""Reads the terms that a loss is the sum of, and tests whether each treats samples separately.

Each term is tested alone. A small one, such as a router's balance loss, would vanish in the
rounding of the total, and terms with different masks are means over different counts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _disable_current_modes

from fixkit.adapting.apart.refusal import GradientWatch
from fixkit.common.loss_graph import cross_entropy_info, may_be_offloaded

_KEY = "loss term"
_SUMS = re.compile(r"(Add|Sub|Rsub)Backward\d")
_MULTIPLES = re.compile(
    r"(Mul|Div|Neg|Sum|Mean|View|Squeeze|Unsqueeze|ToCopy|Clone|Alias)Backward\d"
)


@dataclass(frozen=True)
class Term:
    """A scalar that depends on the parameters.

    Attributes:
        value: Its value.
        count: What it is a mean over, if it is one: label tokens, or the elements of its input.
        divisor: What it is divided by on its way into the loss.
    """

    value: float
    count: float = 1.0
    divisor: float = 1.0


class TermRecorder(GradientWatch):
    """Notes each scalar's value on its autograd node."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        node: Any = result.grad_fn if type(result) is Tensor and result.numel() == 1 else None
        if node is not None and _KEY not in node.metadata:
            count = args[0].numel() if args and isinstance(args[0], Tensor) else 1
            node.metadata[_KEY] = _term(result, count)
        return result


def terms_of(loss: Tensor) -> list[Term]:
    """Return the terms of a loss that was computed under a ``TermRecorder``."""
    node: Any = loss.grad_fn
    if node is None:
        return [Term(float(loss))]
    if _KEY not in node.metadata:
        node.metadata[_KEY] = _term(loss, 1)
    terms, stack = [], [(node, 1.0)]
    while stack:
        node, divisor = stack.pop()
        inputs = [source for source, _ in node.next_functions if source is not None]
        is_quotient = node.name().startswith("Div") and node.next_functions[0][0] is None
        is_multiple = _MULTIPLES.fullmatch(node.name()) and len(inputs) == 1 and not is_quotient
        if (is_multiple or _SUMS.fullmatch(node.name())) and all(
            _KEY in n.metadata for n in inputs
        ):
            if node.name() == "DivBackward0" and not may_be_offloaded(node._raw_saved_other):
                divisor *= float(node._saved_other)
            stack += [(source, divisor) for source in inputs]
        else:
            terms.append(replace(node.metadata[_KEY], divisor=divisor))
    return terms


def injects_a_loss(loss: Tensor) -> bool:
    """Whether a layer hands a scalar of its own to the backward pass, as some routers do."""
    stack: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(stack)
    while stack:
        node = stack.pop()
        inputs = {source for source, _ in node.next_functions if source is not None}
        outputs = getattr(node, "_input_metadata", ())  # torch 2.3 has none.
        if isinstance(node, BackwardCFunction) and _KEY not in node.metadata:
            takes_scalar = any(_KEY in source.metadata for source in inputs)
            if takes_scalar and outputs and all(math.prod(out.shape) > 1 for out in outputs):
                return True
        stack += inputs - seen
        seen |= inputs
    return False


def are_separate(
    one: Sequence[Term], other: Sequence[Term], both: Sequence[Term], tolerance: float
) -> bool:
    """Whether the terms of two samples in one batch are sums or means of their terms alone."""
    if len(one) == len(other) == len(both):
        return all(_is_separate(*terms, tolerance) for terms in zip(one, other, both, strict=True))
    # A loop over the samples adds terms for each. Then every term must be some sample's own.
    own = [term.value for term in (*one, *other)]
    return all(
        any(is_close(term.value, value, tolerance) for value in own)
        or any(_is_separate(a, b, term, tolerance) for a in one for b in other)
        for term in both
    )


def is_close(value: float, expected: float, tolerance: float) -> bool:
    """Compare two losses. One near 0 is the difference of larger numbers, and has their error."""
    return math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance / 20)


def _is_separate(one: Term, other: Term, both: Term, tolerance: float) -> bool:
    is_count = all(
        math.isclose(t.divisor % 1, t.divisor % 1 > 0.5, abs_tol=1e-3) for t in (one, other)
    )
    if not is_count and one.count and other.count and one.divisor != other.divisor:
        return False  # A mean with weights, each of which would cancel in a batch of one.
    expected = [one.value + other.value, (one.value + other.value) / 2]
    if counted := [term for term in (one, other) if term.count]:
        total = sum(term.value * term.count for term in counted)
        expected.append(total / sum(term.count for term in counted))
    return any(is_close(both.value, value, tolerance) for value in expected)


def _term(scalar: Tensor, count: float) -> Term:
    with _disable_current_modes():
        info = cross_entropy_info(scalar)
    return Term(float(scalar.detach()), count if info is None else float(info.targets))
