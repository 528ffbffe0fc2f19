"""Token-weighted gradient accumulation: microbatches and ranks give one large batch's gradient.

An update's number of label tokens is known only after its last microbatch. So each backward pass
divides its summed loss by a provisional divisor, the same on all ranks, and the accumulated
gradients are then corrected by one factor. That divisor starts as the trainer's own, so where all
microbatches have equally many label tokens, nothing is multiplied at all.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed

from fixkit.common.distributed import collective_device
from fixkit.fixes.loss.gradients import AccumulatedGrads, inspect_graph
from fixkit.report.finding import Finding, Notify, Status
from fixkit.steps import Microbatch, StepWatcher

SETTING = "loss.weigh_by_tokens"
_DEFAULT_DIVISOR = 1024.0


class SkipReason(enum.Enum):
    """Why token weighting cannot go on. Each value completes a sentence of the report."""

    OTHER_LOSS = (
        "the step's loss is not a plain mean cross-entropy, or is hidden by compiling or offloading"
    )
    AUX_LOSS = "a layer, such as a router, adds a loss of its own during the backward pass"
    SEVERAL_TASKS = "their cross-entropies are over different numbers of classes"
    GRADS_CHANGED = "the gradients are clipped, cleared or used before its last backward pass"


class TokenWeighting(StepWatcher):
    """Weights each microbatch by its number of label tokens.

    Args:
        grads: The run's gradients.
        notify: Gets the findings.
        ranks: How many ranks average their gradients: one, or all of the default group.
        unsupported_reason: Why the gradients must not be changed, if so. It then only warns.
    """

    fix = "loss"

    def __init__(
        self,
        grads: AccumulatedGrads,
        notify: Notify,
        ranks: int = 1,
        unsupported_reason: str | None = None,
    ) -> None:
        self._grads = grads
        self._notify = notify
        self._ranks = ranks
        self._unsupported_reason = unsupported_reason
        self._update = _Update()
        self._final_totals: _Totals | None = None
        self._previous_tokens: float | None = None
        self._backward_passes = 0
        self._enabled = True
        self._graph_inspected = False
        self._reported: set[Status] = set()

    def begin_window(self, tokens: int | None) -> None:
        self._reset()
        if tokens is not None and self._ranks > 1:
            divisor = self._previous_tokens or float(tokens) or _DEFAULT_DIVISOR
            self._update.provisional_divisor = divisor

    def before_backward(self, microbatch: Microbatch) -> None:
        self._backward_passes += 1
        if microbatch.share is None:
            self._skip_manual_backward()
            return
        update = self._update
        is_whole_batch = (
            microbatch.last and microbatch.share == self._ranks == 1 and not update.label_tokens
        )
        if not self._enabled or is_whole_batch:
            return
        trainer_divisor = self._count(microbatch, microbatch.share)
        # Other ranks learn of a skip reason only at the next all-reduce.
        if update.provisional_divisor is None or (update.skip_reason and self._ranks == 1):
            totals = update.all_reduce(self._ranks, microbatch.last)
            if totals.skip_reason:
                self._skip(totals, totals.skip_reason)
                return
            if totals.complete:
                update.provisional_divisor, self._final_totals = totals.label_tokens, totals
            else:
                # A divisor far too low would overflow fp16 gradients.
                floor = (self._previous_tokens or 0.0) / 2
                update.provisional_divisor = max(totals.trainer_divisor, floor) or _DEFAULT_DIVISOR
        if self._unsupported_reason or microbatch.loss is None:
            return
        if update.skip_reason:
            weight = 1.0
        elif update.provisional_divisor:
            weight = trainer_divisor / update.provisional_divisor
        else:
            weight = 0.0
        update.trainer_scale += microbatch.share if weight else 0.0
        update.applied_scale += microbatch.share * weight
        if not _is_one(weight):
            microbatch.loss = _ScaleGradient.apply(microbatch.loss, weight)  # type: ignore[no-untyped-call]

    def after_backward(self, microbatch: Microbatch) -> None:
        update = self._update
        if not (self._enabled and update.label_tokens):
            return
        if not microbatch.last:
            expects_grads = update.label_tokens[-1] and not self._unsupported_reason
            if expects_grads and not self._grads.remember():  # An optimizer ran in the pass.
                update.skip_reason = update.skip_reason or SkipReason.GRADS_CHANGED
            return
        totals = self._final_totals or update.all_reduce(self._ranks, last=True)
        self._reset()
        if totals.skip_reason:
            self._skip(totals, totals.skip_reason)
        elif totals.label_tokens and update.provisional_divisor:
            self._previous_tokens = totals.label_tokens
            self._rescale(update.provisional_divisor / totals.label_tokens)
            if not all(_is_one(each / totals.label_tokens) for each in update.trainer_divisors):
                self._report_uneven(update)

    def after_update(self) -> None:
        self._backward_passes = 0

    def _reset(self) -> None:
        self._update, self._final_totals = _Update(), None
        self._grads.forget()

    def _count(self, microbatch: Microbatch, loss_scale: float) -> float:
        """Count a microbatch. Return what the trainer would divide its summed loss by, or 0."""
        update, info = self._update, microbatch.origin
        given = microbatch.divisor
        if given is not None:
            given = float(torch.as_tensor(given).reshape(-1)[0])
            update.given_divisors.add(given)
        if self._grads.were_changed():
            update.skip_reason = update.skip_reason or SkipReason.GRADS_CHANGED
        if info is None:
            update.label_tokens.append(0.0)
            if microbatch.loss is not None:
                update.skip_reason = update.skip_reason or SkipReason.OTHER_LOSS
            return 0.0
        tokens, scale = torch.stack([info.targets, info.scale]).tolist()
        update.label_tokens.append(tokens)
        if not tokens or update.skip_reason:
            return 0.0
        is_mean = _is_one(scale * tokens)
        if not loss_scale or not (is_mean or (given is not None and _is_one(scale * given))):
            update.skip_reason = SkipReason.OTHER_LOSS
        elif update.classes not in (0, info.classes):
            update.skip_reason = SkipReason.SEVERAL_TASKS
        elif self._first_graph_has_aux_loss(microbatch.loss):
            update.skip_reason = SkipReason.AUX_LOSS
        else:
            update.classes = info.classes
            update.uses_given_divisor |= not is_mean
            update.trainer_divisors.append(1 / (scale * loss_scale))
            return update.trainer_divisors[-1]
        return 0.0

    def _first_graph_has_aux_loss(self, loss: Tensor) -> bool:
        """Inspect the run's first graph, which also shows what else is trained."""
        if self._graph_inspected or self._unsupported_reason:
            return False
        self._graph_inspected, graph = True, inspect_graph(loss)
        self._grads.include(graph.leaves)
        return graph.has_aux_loss

    def _rescale(self, factor: float) -> None:
        if not self._unsupported_reason and not _is_one(factor):
            self._grads.multiply(factor)

    def _report_uneven(self, update: _Update) -> None:
        counts = ", ".join(f"{count:,.0f}" for count in update.label_tokens[:8])
        counts += ", ..." if len(update.label_tokens) > 8 else ""
        where = f" on one of {self._ranks} ranks" if self._ranks > 1 else ""
        seen = (
            f"The microbatches of an update had {counts} label tokens{where}, and the trainer's "
            "weighting differs from that of one large batch."
        )
        if self._unsupported_reason:
            self._report("warning", seen, f"It is not corrected: {self._unsupported_reason}.")
        else:
            self._report("fixed", seen, "Every label token now counts the same.")

    def _skip(self, totals: _Totals, reason: SkipReason) -> None:
        self._disable(totals)
        self._report(
            "warning",
            f"An update has several microbatches or ranks, and {reason.value}.",
            "From that microbatch on they are weighted as the trainer does it, which can differ "
            "from one large batch.",
        )

    def _skip_manual_backward(self) -> None:
        if self._enabled:
            has_begun = bool(self._update.label_tokens)
            self._disable(self._update.all_reduce(self._ranks, last=True) if has_begun else None)
        if self._backward_passes > 1 or self._ranks > 1:
            self._report(
                "warning",
                "An update has several backward passes or ranks, and the script runs them itself.",
                "They are not token-weighted. For the update of one large batch, divide summed "
                "losses by the update's number of label tokens.",
            )

    def _disable(self, totals: _Totals | None) -> None:
        """Provisional loss scales can be far too large, so make them add up to the trainer's."""
        self._enabled = False
        self._reset()
        if totals is not None:
            self._rescale(1 / totals.inflation)

    def _report(self, status: Status, seen: str, done: str) -> None:
        if status not in self._reported:
            self._reported.add(status)
            self._notify(Finding("loss", status, seen, done, SETTING, f"accumulation {status}"))


@dataclass
class _Totals:
    """One update so far, over all ranks. Ranks average their gradients, so counts are means.

    Attributes:
        trainer_divisor: What the trainer would divide the summed loss of a first microbatch by.
        inflation: The sum of the loss scales that were applied, over that of the trainer's.
        complete: Whether every rank has reached its last microbatch.
    """

    label_tokens: float
    trainer_divisor: float
    inflation: float
    skip_reason: SkipReason | None
    complete: bool


@dataclass
class _Update:
    """What this rank has seen of the microbatches of one optimizer step.

    Attributes:
        provisional_divisor: What each summed loss is divided by until the true count is known.
        label_tokens: The count of each microbatch.
        trainer_divisors: For each that has any, what the trainer would divide its summed loss by.
        given_divisors: The values of ``Microbatch.divisor``.
        uses_given_divisor: Whether the model divides by that, and not by its own count.
        classes: How many the cross-entropies are over, or 0 before the first.
        trainer_scale: The sum of the trainer's loss scales, of microbatches that give a gradient.
        applied_scale: The sum of the loss scales that they got instead.
    """

    provisional_divisor: float | None = None
    label_tokens: list[float] = field(default_factory=list)
    trainer_divisors: list[float] = field(default_factory=list)
    given_divisors: set[float] = field(default_factory=set)
    uses_given_divisor: bool = False
    classes: int = 0
    trainer_scale: float = 0.0
    applied_scale: float = 0.0
    skip_reason: SkipReason | None = None

    def all_reduce(self, ranks: int, last: bool) -> _Totals:
        """Return the totals over all ranks. With several, each must call this."""
        own = {
            "label tokens": sum(self.label_tokens),
            "given divisors": sum(self.given_divisors),
            "uses given divisor": self.uses_given_divisor,
            "trainer divisor": sum(self.trainer_divisors[:1]),
            "has trainer divisor": bool(self.trainer_divisors),
            "has classes": bool(self.classes),
            "classes": self.classes,
            "classes squared": self.classes**2,
            "trainer scale": self.trainer_scale,
            "applied scale": self.applied_scale,
            "has more": not last,  # Ranks can have different numbers of microbatches.
            **{reason.name: reason is self.skip_reason for reason in SkipReason},
        }
        sums = _sum_over_ranks(own) if ranks > 1 else own
        reasons = [reason for reason in SkipReason if sums[reason.name]]
        if int(sums["has classes"]) * int(sums["classes squared"]) != int(sums["classes"]) ** 2:
            reasons.append(SkipReason.SEVERAL_TASKS)  # Their variance over the ranks is not zero.
        tokens = sums["given divisors" if sums["uses given divisor"] else "label tokens"]
        applied = sums["applied scale"]
        return _Totals(
            label_tokens=tokens / ranks,
            trainer_divisor=sums["trainer divisor"] / max(sums["has trainer divisor"], 1),
            inflation=applied / sums["trainer scale"] if applied else 1.0,
            skip_reason=next(iter(reasons), None),
            complete=not sums["has more"],
        )


class _ScaleGradient(torch.autograd.Function):
    """Scales a loss's gradient and keeps its value. The NaN mean of no tokens becomes 0."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return loss.clone() if weight else torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output * ctx.weight, None


def _sum_over_ranks(values: dict[str, float]) -> dict[str, float]:
    total = torch.tensor(list(values.values()), dtype=torch.float64, device=collective_device())
    distributed.all_reduce(total)
    return dict(zip(values, total.tolist(), strict=True))


def _is_one(ratio: float) -> bool:
    return math.isclose(ratio, 1, rel_tol=1e-6)
