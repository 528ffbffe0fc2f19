"""The counts of one window of microbatches, on this rank and over all ranks."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

import torch
import torch.distributed as dist


class Doubt(enum.Enum):
    """Why the weighting cannot go on. Each value completes a sentence of the report."""

    LOSS = (
        "the step's loss is not a plain mean cross-entropy, or is hidden by compiling or offloading"
    )
    SIDE_LOSS = "a layer, such as a router, adds a loss of its own during the backward pass"
    TASKS = "their cross-entropies are over different numbers of classes"
    TOUCHED = "the gradients are clipped, cleared or used before its last backward pass"


@dataclass
class Totals:
    """The windows of all ranks so far. Ranks average their gradients, so counts are means.

    Attributes:
        stock: What the trainer would divide the summed loss of a first microbatch by.
        inflation: How much more the microbatches weigh together than the trainer meant them to.
    """

    targets: float
    stock: float
    inflation: float
    doubt: Doubt | None
    complete: bool


@dataclass
class Window:
    """What this rank has seen of one window.

    Attributes:
        targets: The count of each microbatch.
        stock: For each that has targets, what the trainer would divide their sum by.
        divisors: The trainer's own counts of the window, if the model divides by them.
        classes: How many the cross-entropies are over, or 0 before the first.
        shares: The sum of the trainer's weights for the microbatches that give a gradient.
        weights: The sum of the weights that they got.
    """

    guess: float | None = None
    targets: list[float] = field(default_factory=list)
    stock: list[float] = field(default_factory=list)
    divisors: set[float] = field(default_factory=set)
    uses_divisor: bool = False
    classes: int = 0
    shares: float = 0.0
    weights: float = 0.0
    doubt: Doubt | None = None

    def totals(self, ranks: int, last: bool) -> Totals:
        """With several ranks, each must call this."""
        own = {
            "targets": sum(self.targets),
            "divisors": sum(self.divisors),
            "uses divisor": self.uses_divisor,
            "stock": sum(self.stock[:1]),
            "with stock": bool(self.stock),
            "with classes": bool(self.classes),
            "classes": self.classes,
            "squares": self.classes**2,
            "shares": self.shares,
            "weights": self.weights,
            "more": not last,  # Ranks can have different numbers of microbatches.
            **{doubt.name: doubt is self.doubt for doubt in Doubt},
        }
        sums = _sum_over_ranks(own) if ranks > 1 else own
        doubts = [doubt for doubt in Doubt if sums[doubt.name]]
        if int(sums["with classes"]) * int(sums["squares"]) != int(sums["classes"]) ** 2:
            doubts.append(Doubt.TASKS)  # Their variance over the ranks is not zero.
        return Totals(
            targets=sums["divisors" if sums["uses divisor"] else "targets"] / ranks,
            stock=sums["stock"] / max(sums["with stock"], 1),
            inflation=sums["weights"] / sums["shares"] if sums["weights"] else 1.0,
            doubt=next(iter(doubts), None),
            complete=not sums["more"],
        )


def _sum_over_ranks(values: dict[str, float]) -> dict[str, float]:
    served = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    device = "cpu" if "cpu" in served else served[0]
    total = torch.tensor(list(values.values()), dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return dict(zip(values, total.tolist(), strict=True))
