"""Makes the microbatches of a window, on all ranks, give the gradient of one large batch.

A window's count of targets is known only at its end. So each backward pass gives every target the
weight 1 / ``guess``, with one guess for all ranks, and the summed gradients are then corrected by
one factor. The first guess is what the trainer would have used, so where the microbatches are
alike, nothing is multiplied at all.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fixkit.fixes.loss.gradients import Gradients
from fixkit.fixes.loss.graph import survey
from fixkit.fixes.loss.window import Doubt, Totals, Window
from fixkit.report.finding import Finding, Notify, Status
from fixkit.steps import Microbatch, StepWatcher

SETTING = "loss.weigh_by_tokens"
_BLIND_GUESS = 1024.0


class TokenWeighting(StepWatcher):
    """Weighs each microbatch by its number of targets.

    Args:
        gradients: Those of the run.
        notify: Gets the findings.
        ranks: How many ranks average their gradients: one, or all of the default group.
        obstacle: Why the gradients must not be changed, if so. It then only warns.
    """

    fix = "loss"

    def __init__(
        self, gradients: Gradients, notify: Notify, ranks: int = 1, obstacle: str | None = None
    ) -> None:
        self._gradients = gradients
        self._notify = notify
        self._ranks = ranks
        self._obstacle = obstacle
        self._window = Window()
        self._totals: Totals | None = None
        self._previous: float | None = None
        self._passes = 0
        self._on = True
        self._surveyed = False
        self._said: set[Status] = set()

    def begin_window(self, tokens: int | None) -> None:
        self._start_over()
        if tokens is not None and self._ranks > 1:
            self._window.guess = self._previous or float(tokens) or _BLIND_GUESS

    def before_backward(self, microbatch: Microbatch) -> None:
        self._passes += 1
        if microbatch.share is None:
            self._leave_to_the_script()
            return
        window = self._window
        is_whole = microbatch.last and microbatch.share == self._ranks == 1 and not window.targets
        if not self._on or is_whole:
            return
        stock = self._read(microbatch, microbatch.share)
        # Other ranks hear of a doubt only when they next talk.
        if window.guess is None or (window.doubt and self._ranks == 1):
            totals = window.totals(self._ranks, microbatch.last)
            if totals.doubt:
                self._give_up(totals, totals.doubt)
                return
            if totals.complete:
                window.guess, self._totals = totals.targets, totals
            else:
                # A guess far too low would overflow fp16 gradients.
                floor = (self._previous or 0.0) / 2
                window.guess = max(totals.stock, floor) or _BLIND_GUESS
        if self._obstacle or microbatch.loss is None:
            return
        weight = 1.0 if window.doubt else stock / window.guess if window.guess else 0.0
        window.shares += microbatch.share if weight else 0.0
        window.weights += microbatch.share * weight
        if not _is_one(weight):
            microbatch.loss = _Weighted.apply(microbatch.loss, weight)  # type: ignore[no-untyped-call]

    def after_backward(self, microbatch: Microbatch) -> None:
        window = self._window
        if not (self._on and window.targets):
            return
        if not microbatch.last:
            if window.targets[-1] and not self._obstacle and not self._gradients.remember():
                window.doubt = window.doubt or Doubt.TOUCHED  # An optimizer ran in the pass.
            return
        totals = self._totals or window.totals(self._ranks, last=True)
        self._start_over()
        if totals.doubt:
            self._give_up(totals, totals.doubt)
        elif totals.targets and window.guess:
            self._previous = totals.targets
            self._rescale(window.guess / totals.targets)
            if not all(_is_one(stock / totals.targets) for stock in window.stock):
                self._report(window)

    def after_update(self) -> None:
        self._passes = 0

    def _start_over(self) -> None:
        self._window, self._totals = Window(), None
        self._gradients.forget()

    def _read(self, microbatch: Microbatch, share: float) -> float:
        """Note the microbatch. Return what the trainer would divide its sum by, or 0 for none."""
        window, origin = self._window, microbatch.origin
        divisor = microbatch.divisor
        if divisor is not None:
            divisor = float(torch.as_tensor(divisor).reshape(-1)[0])
            window.divisors.add(divisor)
        if self._gradients.were_changed():
            window.doubt = window.doubt or Doubt.TOUCHED
        if origin is None:
            window.targets.append(0.0)
            if microbatch.loss is not None:
                window.doubt = window.doubt or Doubt.LOSS
            return 0.0
        targets, scale = torch.stack([origin.targets, origin.scale]).tolist()
        window.targets.append(targets)
        if not targets or window.doubt:
            return 0.0
        is_mean = _is_one(scale * targets)
        if not share or not (is_mean or (divisor is not None and _is_one(scale * divisor))):
            window.doubt = Doubt.LOSS
        elif window.classes not in (0, origin.classes):
            window.doubt = Doubt.TASKS
        elif self._survey_finds_a_side_loss(microbatch.loss):
            window.doubt = Doubt.SIDE_LOSS
        else:
            window.classes = origin.classes
            window.uses_divisor |= not is_mean
            window.stock.append(1 / (scale * share))
            return window.stock[-1]
        return 0.0

    def _survey_finds_a_side_loss(self, loss: Tensor) -> bool:
        """Look at the run's first graph, which also shows what else is trained."""
        if self._surveyed or self._obstacle:
            return False
        self._surveyed, found = True, survey(loss)
        self._gradients.include(found.leaves)
        return found.has_side_loss

    def _rescale(self, factor: float) -> None:
        if not self._obstacle and not _is_one(factor):
            self._gradients.multiply(factor)

    def _report(self, window: Window) -> None:
        counts = ", ".join(f"{count:,.0f}" for count in window.targets[:8])
        counts += ", ..." if len(window.targets) > 8 else ""
        where = f" on one of {self._ranks} ranks" if self._ranks > 1 else ""
        seen = (
            f"The microbatches of an update had {counts} targets{where}, and the trainer's "
            "weighting differs from that of one large batch."
        )
        if self._obstacle:
            self._say("warning", seen, f"It stays so: {self._obstacle}.")
        else:
            self._say("fixed", seen, "Every target now counts the same.")

    def _give_up(self, totals: Totals, doubt: Doubt) -> None:
        self._stop(totals)
        self._say(
            "warning",
            f"An update has several microbatches or ranks, and {doubt.value}.",
            "From that microbatch on they are weighted as the trainer does it, which can differ "
            "from one large batch.",
        )

    def _leave_to_the_script(self) -> None:
        if self._on:
            is_open = bool(self._window.targets)
            self._stop(self._window.totals(self._ranks, last=True) if is_open else None)
        if self._passes > 1 or self._ranks > 1:
            self._say(
                "warning",
                "An update has several backward passes or ranks, and the script runs them itself.",
                "They are not weighted by their targets. For the update of one large batch, "
                "divide summed losses by the update's count of targets.",
            )

    def _stop(self, totals: Totals | None) -> None:
        """Weights that rest on a guess can be far too large. Give their sum the trainer's size."""
        self._on = False
        self._start_over()
        if totals is not None:
            self._rescale(1 / totals.inflation)

    def _say(self, status: Status, seen: str, done: str) -> None:
        if status not in self._said:
            self._said.add(status)
            self._notify(Finding("loss", status, seen, done, SETTING, f"accumulation {status}"))


class _Weighted(torch.autograd.Function):
    """Scales the gradient and keeps the value, but for the NaN mean of no targets: that is 0."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: float) -> Tensor:
        ctx.weight = weight
        return loss.clone() if weight else torch.zeros_like(loss)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.weight, None


def _is_one(ratio: float) -> bool:
    return math.isclose(ratio, 1, rel_tol=1e-6)
