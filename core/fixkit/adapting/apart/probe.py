"""Finds out from a step's behaviour whether its samples can be run apart, and how it reduces them.

The step runs on a sample, on a batch of its copies, on such a batch of a second sample with its
shapes, and on a batch of both. These batches are as large as the real one, so that they take its
path through the step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fixkit.adapting.apart.dry_run import dry_run
from fixkit.adapting.apart.metrics import TokenCounter
from fixkit.adapting.apart.refusal import CannotRunApart
from fixkit.adapting.apart.samples import partners, smallest_first
from fixkit.adapting.apart.terms import (
    Mixture,
    Term,
    TermRecorder,
    injects_a_loss,
    is_close,
    terms_of,
)
from fixkit.adapting.apart.weights import PartLoss, Reduction
from fixkit.common.nested import copy_nested

Submit = Callable[[Tensor | None], Tensor | None]
Step = Callable[[Any, Submit], Any]

_HALF = (torch.float16, torch.bfloat16)
_COMPARES = (
    "So it compares samples, as in-batch negatives, ranking, batch statistics and a router's "
    "balance loss do, or it draws random numbers of its own for each."
)


@dataclass
class _Loss:
    """What a dry run gave to one backward pass. ``tokens`` and ``scale`` are as in ``PartLoss``."""

    value: float
    terms: Sequence[Term] = ()
    tokens: float | None = None
    scale: float = math.nan
    has_gradient: bool = False

    @property
    def tells(self) -> bool:
        return self.has_gradient and math.isfinite(self.value) and self.value != 0


class _Enough(BaseException):
    """Ends a dry run at its last backward pass, before the step logs anything."""


class Probe:
    """Tests one step.

    Args:
        collate: Makes a batch that is ready for the step from samples.
        model: The model that the step runs.
        owners: Other objects whose attributes the step may change.
    """

    def __init__(
        self, collate: Callable[[list[Any]], Any], model: nn.Module, owners: Sequence[object]
    ) -> None:
        self._collate, self._model, self._owners = collate, model, owners
        self._precision = _Precision()

    def reductions(
        self, step: Step, samples: Sequence[Any], passes: int, size: int
    ) -> list[Reduction] | None:
        """Return the reduction of each of the step's losses. None if no sample has a label.

        Args:
            step: The training step.
            samples: Those that it may be tested on.
            passes: How many losses it submits.
            size: The number of samples in a batch, at least 2.
        """
        found: dict[int, Reduction] = {}
        has_labels = False
        for sample in smallest_first(_required(samples)):
            alone = self._losses(step, [sample], passes)
            has_labels |= any(loss.tokens != 0 for loss in alone)
            new = [index for index, loss in enumerate(alone) if loss.tells and index not in found]
            if not new:
                continue
            with _needing_a_batch():
                copies = self._losses(step, [sample] * size, passes)
            found.update({at: self._reduction(alone[at], copies[at], size) for at in new})
            others = [other for other in samples if other is not sample]
            self._test_mixture(step, sample, copies, partners(sample, others), size)
            self._test_zero_terms(step, sample, copies, others, size)
            if len(found) == passes:
                break
        if has_labels and not found:
            raise CannotRunApart(
                "The loss of each sample alone is 0, is not finite, or has no gradient. So it "
                "compares samples, as in-batch negatives, ranking and batch statistics do."
            )
        return [found.get(index, Reduction.SAMPLES) for index in range(passes)] if found else None

    def test_metrics(
        self, measure: Callable[[Any], Mapping[str, float]], samples: Sequence[Any]
    ) -> set[str] | None:
        """Stop unless each metric is a mean or a sum over samples.

        Returns:
            The names of those that are means over label tokens. None if it could not tell.
        """
        for sample in smallest_first(_required(samples)):
            with dry_run(self._model, self._owners), self._precision:
                alone = measure(self._collate([copy_nested(sample)]))
            counter = TokenCounter()
            with _needing_a_batch(), dry_run(self._model, self._owners), counter:
                twice = measure(self._collate(copy_nested([sample, sample])))
            for name in alone.keys() & twice.keys():
                if math.isfinite(twice[name]):
                    self._is_sum(f"`{name}`", alone[name], twice[name], 2)
            if all(map(math.isfinite, alone.values())):
                return {name for name, value in twice.items() if counter.tokens(value)}
        return None

    def _reduction(self, alone: _Loss, copies: _Loss, size: int) -> Reduction:
        if self._is_sum("The loss", alone.value, copies.value, size):
            return Reduction.SUM
        return Reduction.SAMPLES if copies.tokens is None else Reduction.TOKENS

    def _is_sum(self, name: str, alone: float, copies: float, size: int) -> bool:
        is_sum = abs(copies - size * alone) < abs(copies - alone)
        if not is_close(copies / (size if is_sum else 1), alone, self._precision.tolerance):
            raise CannotRunApart(
                f"{name} is {alone:.6g} for one sample and {copies:.6g} for {size} copies of it, "
                f"which is neither their mean nor their sum. {_COMPARES}"
            )
        return is_sum

    def _test_mixture(
        self, step: Step, sample: Any, copies: list[_Loss], others: list[Any], size: int
    ) -> None:
        for other in others:
            try:
                second = self._losses(step, [other] * size, len(copies))
                both = self._losses(step, ([sample, other] * size)[:size], len(copies))
            except Exception:  # The sample is made up, so it may be invalid.
                continue
            if all(math.isfinite(loss.value) for loss in second):
                for losses in zip(copies, second, both, strict=True):
                    self._require_separate(*losses, size)
                return

    def _test_zero_terms(
        self, step: Step, sample: Any, copies: list[_Loss], others: list[Any], size: int
    ) -> None:
        """A margin or a ranking may be met by any two samples, and not by a batch of many."""
        if not (others and (zeros := _zero_terms(copies))):
            return
        many = ([sample, *(partners(sample, [other])[0] for other in others)] * size)[:size]
        try:
            zeros -= _zero_terms(self._losses(step, many, len(copies)))
            for each in many[1:]:
                if zeros:
                    zeros &= _zero_terms(self._losses(step, [each] * size, len(copies)))
        except Exception:  # The samples are made up, so they may be invalid.
            return
        if zeros:
            raise CannotRunApart(
                f"A term of the loss is 0 for the copies of each sample, and not for a batch of "
                f"them all. {_COMPARES}"
            )

    def _require_separate(self, one: _Loss, other: _Loss, both: _Loss, size: int) -> None:
        if not math.isfinite(one.value):
            return
        # A step may return a constant 0 for a sample that has nothing to train.
        zeros = [Term(0.0, 0.0)] * len(both.terms)
        terms = [loss.terms if loss.value else zeros for loss in (one, other, both)]
        # Weights that are normalised over the batch cancel in a batch of copies.
        scales = [loss.scale * (loss.tokens or math.nan) for loss in (one, other)]
        has_weights = math.isclose(*scales, rel_tol=1e-5) and both.tokens and math.isnan(both.scale)
        mixture = Mixture(size, self._precision.tolerance)
        if has_weights or not mixture.is_separate(terms[0], terms[1], terms[2]):
            raise CannotRunApart(
                f"The loss is {one.value:.6g} for copies of one sample, {other.value:.6g} for "
                f"copies of another and {both.value:.6g} for a batch of both, where a term is "
                f"neither their mean nor their sum. {_COMPARES}"
            )

    def _losses(self, step: Step, samples: list[Any], passes: int) -> list[_Loss]:
        tensors: list[Tensor | None] = []

        def submit(loss: Tensor | None) -> None:
            tensors.append(None if loss is None else loss.clone())
            if len(tensors) == passes:
                raise _Enough

        with dry_run(self._model, self._owners):
            batch = self._collate([copy_nested(sample) for sample in samples])
            with contextlib.suppress(_Enough), self._precision, TermRecorder():
                step(batch, submit)
        losses = [_describe(loss) for loss in tensors]
        return losses + [_Loss(0.0, tokens=0.0)] * (passes - len(losses))


def _describe(loss: Tensor | None) -> _Loss:
    if loss is None:
        return _Loss(0.0, tokens=0.0)
    if injects_a_loss(loss):
        raise CannotRunApart(
            "A layer, such as a router, adds a loss of its own in the backward pass."
        )
    part = PartLoss.of(loss)
    return _Loss(float(loss.detach()), terms_of(loss), part.tokens, part.scale, loss.requires_grad)


def _zero_terms(losses: Sequence[_Loss]) -> set[tuple[int, int]]:
    """Return the places of the terms that are 0, each with that of its loss."""
    return {
        (index, place)
        for index, loss in enumerate(losses)
        for place, term in enumerate(loss.terms)
        if not term.value
    }


def _required(samples: Sequence[Any]) -> Sequence[Any]:
    if not samples:
        raise CannotRunApart("They do not pickle, so the step cannot be tested on them.")
    return samples


@contextlib.contextmanager
def _needing_a_batch() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise CannotRunApart(
            f"The step takes no batch of several samples, even of one shape ({cause}), so it is "
            "not known how it weighs them."
        ) from error


class _Precision(torch.overrides.TorchFunctionMode):
    """Notes how coarsely the step computes. Kernels round differently for each batch size."""

    tolerance = 1e-4

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is Tensor and result.is_floating_point():
            if result.dtype in _HALF:
                self.tolerance = 2e-2
            elif result.device.type != "cpu":  # Matmuls and convolutions may use TF32.
                self.tolerance = max(self.tolerance, 2e-3)
        return result
