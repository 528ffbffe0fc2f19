"""The label tokens of one update: this rank's, and their totals over all ranks."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

import torch
from torch import distributed

from fixkit.common.distributed import collective_device
from fixkit.common.host_sync import to_device, to_host


class SkipReason(enum.Enum):
    """Why token weighting cannot go on, the weightiest first. Each value is a clause."""

    FAULT = "fixkit could not read the step's loss"
    OTHER_LOSS = "the step's loss is not a plain mean cross-entropy, or its graph cannot be read"
    SEVERAL_TASKS = "the cross-entropies of an update are over different numbers of classes"
    ALREADY_WEIGHTED = "the trainer gives the microbatches weights of its own"
    DEEPSPEED = "DeepSpeed keeps the gradients to itself"
    MANUAL = "the script decides when gradients are accumulated, synchronised or cleared"
    AUX_LOSS = "a layer, such as a router, adds a loss of its own during the backward pass"
    GRADS_CHANGED = "the gradients are clipped, cleared or used before the last backward pass"
    UNPROVED = "the step's loss may be meant as a mean over samples or tasks, and not over tokens"

    @property
    def is_obstacle(self) -> bool:
        """Whether the weighting may still be wrong, so that the counts are worth a warning."""
        return self.name not in ("FAULT", "OTHER_LOSS", "SEVERAL_TASKS", "ALREADY_WEIGHTED")


@dataclass
class Totals:
    """One update so far, over all ranks. Ranks average their gradients, so counts are means.

    Attributes:
        label_tokens: What one large batch would divide the summed loss by.
        trainer_divisor: The mean of what the trainer divides the summed losses by.
        even: Whether that is the same for every microbatch with label tokens.
        has_empty: Whether any microbatch has none.
        trainer_scale: How many times one large batch's loss the trainer's losses add up to.
        inflation: The sum of the loss scales that were applied, over that of the trainer's.
        reweighted: Whether any microbatch has had another loss scale than the trainer's.
        complete: Whether every rank has reached its last microbatch.
    """

    label_tokens: float
    trainer_divisor: float
    even: bool
    has_empty: bool
    trainer_scale: float
    inflation: float
    reweighted: bool
    skip_reason: SkipReason | None
    complete: bool


@dataclass
class Update:
    """What this rank has seen of the microbatches of one optimizer step.

    Attributes:
        provisional_divisor: What each summed loss is divided by until the true count is known.
        agreed: Whether all ranks use that divisor.
        final_totals: The totals, if they were complete before the last backward pass.
        label_tokens: The count of each microbatch that has a loss.
        trainer_divisors: For each that has any, what the trainer would divide its summed loss by.
        given_divisors: The values of ``Microbatch.divisor``.
        uses_given_divisor: Whether the model divides by that, and not by its own count.
        classes: How many the cross-entropies are over, or 0 before the first.
        trainer_scale: The sum of the trainer's loss scales, of microbatches that give a gradient.
        replaced_scale: The same, of the backward passes so far, whatever their loss.
        applied_scale: The sum of the loss scales that those got instead.
        reweighted: Whether the two have differed for any microbatch.
        device: Where this rank trains.
    """

    provisional_divisor: float = 0.0
    agreed: bool = False
    final_totals: Totals | None = None
    label_tokens: list[float] = field(default_factory=list)
    trainer_divisors: list[float] = field(default_factory=list)
    given_divisors: set[float] = field(default_factory=set)
    uses_given_divisor: bool = False
    classes: int = 0
    trainer_scale: float = 0.0
    replaced_scale: float = 0.0
    applied_scale: float = 0.0
    reweighted: bool = False
    skip_reasons: set[SkipReason] = field(default_factory=set)
    device: torch.device | None = None

    def all_reduce(self, ranks: int, last: bool) -> Totals:
        """Return the totals over all ranks. With several, each must call this."""
        own = {
            "label tokens": sum(self.label_tokens),
            "empty": self.label_tokens.count(0),
            "given divisors": sum(self.given_divisors),
            "uses given divisor": self.uses_given_divisor,
            "counted": len(self.trainer_divisors),
            "divisors": sum(self.trainer_divisors),
            "divisors squared": sum(divisor**2 for divisor in self.trainer_divisors),
            "has classes": bool(self.classes),
            "classes": self.classes,
            "classes squared": self.classes**2,
            "trainer scale": self.trainer_scale,
            "replaced scale": self.replaced_scale,
            "applied scale": self.applied_scale,
            "reweighted": self.reweighted,
            "has more": not last,  # Ranks can have different numbers of microbatches.
            **{reason.name: reason in self.skip_reasons for reason in SkipReason},
        }
        sums = _sum_over_ranks(own, self.device) if ranks > 1 else own
        if not _all_equal(sums["has classes"], sums["classes"], sums["classes squared"]):
            sums[SkipReason.SEVERAL_TASKS.name] = True
        given, applied = sums["uses given divisor"], sums["applied scale"]
        return Totals(
            label_tokens=sums["given divisors" if given else "label tokens"] / ranks,
            trainer_divisor=sums["divisors"] / max(sums["counted"], 1),
            even=_all_equal(sums["counted"], sums["divisors"], sums["divisors squared"]),
            has_empty=bool(sums["empty"]),
            trainer_scale=1.0 if given else sums["trainer scale"] / ranks,
            inflation=applied / sums["replaced scale"] if applied else 1.0,
            reweighted=bool(sums["reweighted"]),
            skip_reason=next((reason for reason in SkipReason if sums[reason.name]), None),
            complete=not sums["has more"],
        )


def is_one(ratio: float) -> bool:
    """Whether a ratio of numbers that were computed in fp32 is 1."""
    return math.isclose(ratio, 1, rel_tol=1e-6)


def _all_equal(count: float, total: float, total_of_squares: float) -> bool:
    """Whether the variance of some numbers is zero."""
    return math.isclose(count * total_of_squares, total**2, rel_tol=1e-12)


def _sum_over_ranks(values: dict[str, float], near: torch.device | None) -> dict[str, float]:
    own = torch.tensor(list(values.values()), dtype=torch.float64, device="cpu")
    distributed.all_reduce(total := to_device(own, collective_device(near)))
    return dict(zip(values, to_host(total)[0].tolist(), strict=True))
