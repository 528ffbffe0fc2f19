"""Makes the microbatches of a window, on all ranks, give the gradient of one large batch.

A window's count of targets is known only at its end. So each backward pass gives every target the
weight 1 / ``guess``, with one guess for all ranks, and the summed gradients are then corrected by
one factor. The first guess is what the trainer would have used, so where the microbatches are
alike, nothing is multiplied at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fixkit.findings import Finding, Notify, Status
from fixkit.steps import Microbatch, StepWatcher

SETTING = "loss.weigh_by_tokens"
_BLIND_GUESS = 1024.0


@dataclass
class _Window:
    """What this rank has seen of one window.

    Attributes:
        targets: The count of each microbatch.
        stock: For each that has targets, what the trainer would divide their sum by.
        divisors: The trainer's own counts of the window, if the model divides by them.
    """

    guess: float | None = None
    targets: list[float] = field(default_factory=list)
    stock: list[float] = field(default_factory=list)
    divisors: set[float] = field(default_factory=set)
    uses_divisor: bool = False
    unknown: bool = False


@dataclass
class _Totals:
    """The windows of all ranks so far. Ranks average their gradients, so counts are means."""

    targets: float
    stock: float
    unknown: bool
    complete: bool


class TokenWeighting(StepWatcher):
    """Weighs each microbatch by its number of targets.

    Args:
        parameters: Returns every tensor that can hold a gradient.
        notify: Gets the findings.
        ranks: How many ranks average their gradients: one, or all of the default group.
        obstacle: Why the gradients must not be changed, if so. It then only warns.
    """

    fix = "loss"

    def __init__(
        self,
        parameters: Callable[[], Iterable[Tensor]],
        notify: Notify,
        ranks: int = 1,
        obstacle: str | None = None,
    ) -> None:
        self._parameters = parameters
        self._notify = notify
        self._ranks = ranks
        self._obstacle = obstacle
        self._window = _Window()
        self._totals: _Totals | None = None
        self._previous: float | None = None
        self._passes = 0
        self._on = True
        self._said: set[Status] = set()

    def begin_window(self, tokens: int | None) -> None:
        self._window, self._totals = _Window(), None
        if tokens is not None and self._ranks > 1:
            self._window.guess = self._previous or float(tokens) or _BLIND_GUESS

    def before_backward(self, microbatch: Microbatch) -> None:
        self._passes += 1
        if microbatch.share is None:
            self._leave_to_the_script()
        window = self._window
        is_whole = microbatch.last and microbatch.share == self._ranks == 1 and not window.targets
        if not self._on or is_whole:
            return
        targets, stock = self._read(microbatch)
        if window.guess is None:
            totals = self._gather(microbatch.last)
            if totals.unknown:
                self._give_up()
                return
            if totals.complete:
                window.guess, self._totals = totals.targets, totals
            else:
                # A guess far too low would overflow fp16 gradients.
                floor = (self._previous or 0.0) / 2
                window.guess = max(totals.stock, floor) or _BLIND_GUESS
        if window.unknown or self._obstacle or microbatch.loss is None:
            return
        weight = stock / window.guess if targets and window.guess else 0.0
        if not _is_one(weight):
            microbatch.loss = _Weighted.apply(microbatch.loss, weight)  # type: ignore[no-untyped-call]

    def after_backward(self, microbatch: Microbatch) -> None:
        window = self._window
        if not (self._on and microbatch.last and window.targets):
            return
        totals = self._totals or self._gather(last=True)
        self._window, self._totals = _Window(), None
        if totals.unknown:
            self._give_up()
        elif totals.targets and window.guess:
            self._previous = totals.targets
            if not self._obstacle:
                self._rescale(window.guess / totals.targets)
            if not all(_is_one(stock / totals.targets) for stock in window.stock):
                self._report(window)

    def after_update(self) -> None:
        self._passes = 0

    def _read(self, microbatch: Microbatch) -> tuple[float, float]:
        """Note the microbatch. Return its targets, and what the trainer would divide them by."""
        window = self._window
        targets = stock = 0.0
        divisor = microbatch.divisor
        if divisor is not None:
            divisor = float(torch.as_tensor(divisor).reshape(-1)[0])
            window.divisors.add(divisor)
        if microbatch.loss is not None and (origin := microbatch.origin) is not None:
            targets, scale = torch.stack([origin.targets, origin.scale]).tolist()
            if targets and not _is_one(scale * targets):
                is_share_of_window = divisor is not None and _is_one(scale * divisor)
                window.uses_divisor |= is_share_of_window
                window.unknown |= not is_share_of_window
            if targets and not microbatch.share:
                window.unknown = True
            if targets and microbatch.share and not window.unknown:
                stock = 1 / (scale * microbatch.share)
                window.stock.append(stock)
        elif microbatch.loss is not None:
            window.unknown = True
        window.targets.append(targets)
        return targets, stock

    def _gather(self, last: bool) -> _Totals:
        window = self._window
        own = [
            sum(window.targets),
            sum(window.divisors),
            window.uses_divisor,
            sum(window.stock[:1]),
            bool(window.stock),
            window.unknown,
            not last,  # Ranks can have different numbers of microbatches.
        ]
        sums = _sum_over_ranks(own) if self._ranks > 1 else own
        targets, divisors, uses_divisor, stock, with_targets, unknown, more = sums
        count = divisors if uses_divisor else targets
        return _Totals(count / self._ranks, stock / max(with_targets, 1), bool(unknown), not more)

    def _rescale(self, factor: float) -> None:
        if _is_one(factor):
            return
        gradients = {id(p.grad): p.grad for p in self._parameters() if p.grad is not None}
        with torch.no_grad():
            for gradient in gradients.values():
                gradient.mul_(factor)

    def _report(self, window: _Window) -> None:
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

    def _give_up(self) -> None:
        self._on = False
        self._say(
            "warning",
            "An update has several microbatches or ranks, and the step's loss is not a plain mean "
            "cross-entropy, or is hidden by compiling or offloading.",
            "From that microbatch on they are weighted as the trainer does it, which can differ "
            "from one large batch.",
        )

    def _leave_to_the_script(self) -> None:
        self._on = False
        if self._passes > 1 or self._ranks > 1:
            self._say(
                "warning",
                "An update has several backward passes or ranks, and the script runs them itself.",
                "They are not weighted by their targets. For the update of one large batch, "
                "divide summed losses by the update's count of targets.",
            )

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


def _sum_over_ranks(values: list[float]) -> list[float]:
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    device = "cpu" if "cpu" in served else served[0]
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()
