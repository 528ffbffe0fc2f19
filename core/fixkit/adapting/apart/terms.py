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
_ARITHMETIC = re.compile(r"(Add|Sub|Rsub|Mul|Div|Neg|ToCopy|Clone)Backward\d")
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


def outline(loss: Tensor | None) -> tuple[str, ...]:
    """Return the names of the operations whose results a loss adds up or multiplies."""
    stack: list[Any] = [] if loss is None or loss.grad_fn is None else [loss.grad_fn]
    names, seen = [], set(stack)
    while stack:
        node = stack.pop()
        if _ARITHMETIC.fullmatch(node.name()):
            inputs = {source for source, _ in node.next_functions if source is not None}
            stack += inputs - seen
            seen |= inputs
        else:
            names.append(node.name())
    return tuple(sorted(names))


@dataclass(frozen=True)
class Mixture:
    """A batch of ``size`` samples, in which two take turns."""

    size: int
    tolerance: float

    def is_separate(self, one: Sequence[Term], other: Sequence[Term], both: Sequence[Term]) -> bool:
        """Whether its terms, ``both``, follow from those of a batch of each sample's copies."""
        if not len(one) == len(other) == len(both):  # The step branches on the data.
            return all(
                self._is_among(term, (*one, *other))
                or any(self._is_mixed(a, b, term) for a in one for b in other)
                for term in both
            )
        # A loop over the samples has a term for each. Those are mixed only in their sum.
        rest = [terms for terms in zip(one, other, both, strict=True) if not self._is_mixed(*terms)]
        sums = (Term(sum(terms[at].value for terms in rest)) for at in range(3))
        return all(self._is_among(term, own) for *own, term in rest) and self._is_mixed(*sums)

    def _is_among(self, term: Term, others: Sequence[Term]) -> bool:
        return any(is_close(term.value, other.value, self.tolerance) for other in others)

    def _is_mixed(self, one: Term, other: Term, both: Term) -> bool:
        divisors = [term.divisor / self.size for term in (one, other)]
        is_count = all(math.isclose(d % 1, d % 1 > 0.5, abs_tol=1e-3) for d in divisors)
        if not is_count and one.count and other.count and one.divisor != other.divisor:
            return False  # A mean with weights, each of which would cancel in a batch of one.
        first, second = (self.size + 1) // 2, self.size // 2
        return any(
            is_close(both.value, (a * one.value + b * other.value) / (a + b), self.tolerance)
            for a, b in ((first, second), (first * one.count, second * other.count))
            if a + b
        )


def is_close(value: float, expected: float, tolerance: float) -> bool:
    """Compare two losses. One near 0 is the difference of larger numbers, and has their error."""
    return math.isclose(value, expected, rel_tol=tolerance, abs_tol=tolerance / 20)


def _term(scalar: Tensor, count: float) -> Term:
    with _disable_current_modes():
        info = cross_entropy_info(scalar)
    return Term(float(scalar.detach()), count if info is None else float(info.targets))
