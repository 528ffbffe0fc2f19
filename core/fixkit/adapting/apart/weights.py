"""Combines the losses of a batch's parts into the loss that the whole batch would have."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fixkit.common.loss_graph import cross_entropy_info, mark_cross_entropy


class Reduction(enum.Enum):
    """How a loss is reduced over a batch. Each value completes a sentence of the report."""

    TOKENS = "weighted by their label tokens"
    SUM = "summed, as the step sums over a batch"
    SAMPLES = "averaged, so that each sample counts the same"


@dataclass
class PartLoss:
    """The loss of one part.

    Attributes:
        tensor: None if the step skipped the part.
        tokens: Its label tokens, if it is a multiple of one cross-entropy.
        scale: The factor on each label token's loss. NaN if they differ, or if there is none.
        classes: How many classes that cross-entropy is over.
    """

    tensor: Tensor | None
    tokens: float | None = None
    scale: float = math.nan
    classes: int = 0

    @classmethod
    def of(cls, loss: Tensor | None) -> PartLoss:
        """Describe ``loss``. It is copied, since the step may go on to change it in place."""
        if loss is None:
            return cls(None, 0.0)
        if (info := cross_entropy_info(loss)) is None:
            return cls(loss.clone())
        tokens, scale = float(info.targets), float(info.scale)
        if math.isnan(scale) and bool(loss.isnan()):  # Divided by the sum of an empty mask.
            tokens = 0.0
        return cls(loss.clone(), tokens, scale, info.classes)


def weigh(
    losses: Sequence[PartLoss], sizes: Sequence[int], reduction: Reduction
) -> tuple[Reduction, list[float]]:
    """Return the reduction that holds for these parts, and each part's weight.

    ``reduction`` is what the step did on copies of a sample, where a mean over tokens looks
    like a sum that is divided by the batch size. Parts of different lengths tell the two apart.
    """
    if all(loss.tokens == 0 for loss in losses):  # The stacked batch would have no label either.
        last = max((i for i, loss in enumerate(losses) if loss.tensor is not None), default=-1)
        return reduction, [float(i == last) for i in range(len(losses))]
    if reduction is Reduction.SUM:
        return reduction, [float(loss.tokens != 0) for loss in losses]
    if reduction is Reduction.TOKENS and _are_token_means(losses):
        counts = [loss.tokens or 0.0 for loss in losses]
        return reduction, [count / sum(counts) for count in counts]
    shares = [size * (loss.tokens != 0) for loss, size in zip(losses, sizes, strict=True)]
    return Reduction.SAMPLES, [share / sum(sizes) for share in shares]


def combine(
    losses: Sequence[PartLoss],
    weights: Sequence[float],
    reduction: Reduction,
    *,
    before_last: Callable[[Tensor], None] | None = None,
    retain_graph: bool = False,
) -> Tensor | None:
    """Return the weighted sum. If it is one cross-entropy, ``cross_entropy_info`` says so.

    Args:
        losses: Those of the parts.
        weights: A part with the weight 0 is left out, since its gradient can be NaN.
        reduction: How they were found. A mean over samples must not pass for one over tokens.
        before_last: If given, each part gets a backward pass of its own, inside that of the result.
            This is called with the loss of the last one, just before its turn.
        retain_graph: Whether those passes must keep their graphs.
    """
    live = [(loss, weight) for loss, weight in zip(losses, weights, strict=True) if weight]
    terms = [loss.tensor * weight for loss, weight in live if loss.tensor is not None]
    if not terms:
        return None
    joined = terms
    if before_last is not None:
        joined = [term for term in terms if term.requires_grad][-1:]
    earlier = [term for term in terms if all(term is not other for other in joined)]

    def run_earlier(grad_output: Tensor) -> None:
        while earlier:
            if (term := earlier.pop(0)).requires_grad:
                again = torch.is_grad_enabled()
                term.backward(grad_output.to(term), retain_graph or again, create_graph=again)
        if before_last is not None:
            before_last(joined[0])

    value = sum(term.detach() for term in terms)
    result: Tensor = _Sum.apply(value, run_earlier, *joined)  # type: ignore[no-untyped-call]
    if reduction is not Reduction.SAMPLES:
        _mark(result, live)
    return result


def _are_token_means(losses: Sequence[PartLoss]) -> bool:
    live = [loss for loss in losses if loss.tokens != 0]
    if any(loss.tokens is None for loss in live):
        return False
    if all(loss.scale == 1 != loss.tokens for loss in live):
        return False
    return _all_close([loss.scale * (loss.tokens or 0.0) for loss in live])


def _mark(result: Tensor, live: Sequence[tuple[PartLoss, float]]) -> None:
    if any(loss.tokens is None for loss, _ in live) or len({loss.classes for loss, _ in live}) > 1:
        return
    tokens = sum(loss.tokens or 0.0 for loss, _ in live)
    scales = [loss.scale * weight for loss, weight in live]
    if not tokens or _all_close(scales):
        count, scale = torch.tensor([tokens, scales[0]], device="cpu")
        mark_cross_entropy(result, count, count, live[0][0].classes, None, scale)


def _all_close(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=1e-5) for value in values)


class _Sum(torch.autograd.Function):
    """The sum of some terms, whose value is given. Its backward pass calls ``first`` first."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, first: Callable[[Tensor], None], *terms: Tensor) -> Tensor:
        ctx.first, ctx.count = first, len(terms)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        ctx.first(grad_output)
        return None, None, *[grad_output] * ctx.count
