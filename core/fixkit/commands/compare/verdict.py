"""Decides whether two runs gave the same result, to rounding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fixkit.commands.compare.processes import Outcome
from fixkit.commands.compare.records import Step, TensorStep
from fixkit.commands.compare.tolerance import (
    MOST_BACKWARD_PASSES,
    MOST_SKIPPED,
    TOLERANCES,
    coarsest,
)
from fixkit.common.text import plural

Kind = Literal["agree", "differ", "rescued", "broken", "cannot tell"]
EXIT_CODES: dict[Kind, int] = {"agree": 0, "differ": 1, "rescued": 1, "broken": 1, "cannot tell": 2}


@dataclass(frozen=True)
class Verdict:
    """What a comparison shows. ``broken``: the command runs, but not with fixkit."""

    kind: Kind
    reason: str


@dataclass(frozen=True)
class Totals:
    """One step over all ranks: the mean loss, the whole model's norms, the slowest rank's time."""

    loss: float | None
    grad_norm: float
    change_norm: float
    peak_bytes: int
    seconds: float | None

    @classmethod
    def of(cls, run: Outcome, index: int) -> "Totals":
        """Return the totals of a step that all ranks made."""
        steps = _step(run, index)
        losses = [step.loss for step in steps if step.loss is not None]
        return cls(
            sum(losses) / len(losses) if losses else None,
            math.hypot(*(t.grad_norm / math.sqrt(t.replicas) for t in _tensors(steps))),
            math.hypot(*(t.change_norm / math.sqrt(t.replicas) for t in _tensors(steps))),
            max(step.peak_bytes for step in steps),
            max((step.seconds for step in steps if step.seconds is not None), default=None),
        )


def judge(without: Outcome, fixed: Outcome) -> Verdict:
    """Compare the run without fixkit and the run with it."""
    before, after = failure(without), failure(fixed)
    if before and after:
        if before == after:
            return Verdict("cannot tell", f"With and without fixkit, the command {before}.")
        reason = f"Without fixkit the command {before}, and with fixkit it {after}."
        return Verdict("cannot tell", reason)
    if before:
        return Verdict("rescued", f"Without fixkit the command {before}. With fixkit it trains.")
    if after:
        return Verdict("broken", f"The command runs without fixkit, but with it {after}.")
    # Half precision's rounding can hide a change of a few percent. A known change needs less proof.
    is_changed = any(finding.effect == "changed_result" for finding in fixed.findings)
    if found := difference(without, fixed, closely=is_changed):
        return Verdict("differ", f"{found[0].upper()}{found[1:]}.")
    steps, precision = plural(without.steps, "step"), _precision(without, fixed)
    reason = f"Losses, gradients and weights are the same for {steps}, to rounding in {precision}."
    return Verdict("agree", reason)


def judge_repeat(without: Outcome, again: Outcome) -> Verdict | None:
    """Return a verdict if a second run without fixkit shows that no comparison can be trusted."""
    first, second = failure(without), failure(again)
    if first and second:
        return None
    found = f"only one {first or second}" if first or second else difference(without, again)
    if found is None:
        return None
    return Verdict(
        "cannot tell",
        f"The script is not repeatable. Two runs without fixkit differ: {found}. Seed every "
        "generator that it makes, and use deterministic kernels.",
    )


def failure(run: Outcome) -> str | None:
    """Return how the run failed to train, as a verb phrase."""
    if run.exit_code:
        how = f"exit code {run.exit_code}" if run.exit_code > 0 else f"signal {-run.exit_code}"
        when = f"after step {run.steps}" if run.steps else "before its first step"
        return f"crashes {when} ({how})"
    if run.ending == "skipped":
        return f"has {MOST_SKIPPED} steps in a row skipped by its gradient scaler"
    if not run.steps:
        passes = f" in {MOST_BACKWARD_PASSES:,} backward passes" if run.ending else ""
        return f"makes no optimizer step{passes}"
    for index in range(run.steps):
        totals = Totals.of(run, index)
        if not math.isfinite((totals.loss or 0.0) + totals.grad_norm + totals.change_norm):
            return f"gives NaN or infinity at step {index + 1}"
    return None


def difference(first: Outcome, second: Outcome, *, closely: bool = False) -> str | None:
    """Return the first difference that rounding does not explain; with ``closely``, fp32's."""
    if first.ranks.keys() != second.ranks.keys():
        return f"one run trains on {plural(len(first.ranks), 'rank')}, one on {len(second.ranks)}"
    precision = "fp32" if closely else _precision(first, second)
    moved: list[NDArray[Any]] = []
    drift = 0.0
    for index in range(min(first.steps, second.steps)):
        ours, theirs = (list(_tensors(_step(run, index))) for run in (first, second))
        if [t.shape for t in ours] != [t.shape for t in theirs]:
            return f"at step {index + 1} the trained parameters differ in number or shape"
        # Adam makes a full step of the rounding in a gradient that is all but zero. Weights that
        # have drifted apart in that way give gradients that differ by up to twice as much.
        tolerance = TOLERANCES[precision] + 2 * drift
        distances = _distances(Totals.of(first, index), Totals.of(second, index), ours, theirs)
        if beyond := [f"{name} by {far:.2%}" for name, far in distances.items() if far > tolerance]:
            listed = " and ".join(filter(None, [", ".join(beyond[:-1]), beyond[-1]]))
            allowed = f"rounding in {precision} explains {tolerance:.2%}"
            return f"at step {index + 1} they differ in {listed}; {allowed}"
        changes = [_joined(t.change_projection for t in tensors) for tensors in (ours, theirs)]
        if moved and moved[0].shape == changes[0].shape:
            changes = [so_far + change for so_far, change in zip(moved, changes, strict=True)]
        moved = changes
        drift = _relative(*moved)
    if first.steps != second.steps:
        return f"one run makes {plural(first.steps, 'step')}, and one {second.steps}"
    return None


def _distances(
    first: Totals, second: Totals, ours: Sequence[TensorStep], theirs: Sequence[TensorStep]
) -> dict[str, float]:
    losses = first.loss or 0.0, second.loss or 0.0
    grads = [_joined(t.grad_projection for t in tensors) for tensors in (ours, theirs)]
    norms = np.array([first.grad_norm]), np.array([second.grad_norm])
    return {
        # A loss near zero, such as a policy gradient's, is a sum of terms that are not.
        "the loss": abs(losses[0] - losses[1]) / max(*map(abs, losses), 1.0),
        "the gradient": max(_relative(*grads), _relative(*norms)),
        "the weight change": _change_distance(ours, theirs),
    }


def _change_distance(ours: Sequence[TensorStep], theirs: Sequence[TensorStep]) -> float:
    """Weigh each element by its gradient, so that Adam's magnified rounding counts for nothing."""
    apart = size = 0.0
    for one, other in zip(ours, theirs, strict=True):
        if len(one.grad_sample):
            weight = np.minimum(abs(one.grad_sample), abs(other.grad_sample))
            weight *= max(math.prod(one.shape) / len(weight), 1)
            apart += weight @ abs(one.change_sample - other.change_sample)
            size += weight @ np.maximum(abs(one.change_sample), abs(other.change_sample))
    if not size:  # The optimizer has no gradients, as in zeroth-order methods.
        return _relative(*(_joined(t.change_projection for t in run) for run in (ours, theirs)))
    return float(apart / size)


def _relative(first: NDArray[Any], second: NDArray[Any]) -> float:
    size = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(first - second) / size) if size else 0.0


def _joined(arrays: Iterable[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(list(arrays))


def _precision(*runs: Outcome) -> str:
    return coarsest(step.precision for run in runs for rank in run.ranks.values() for step in rank)


def _step(run: Outcome, index: int) -> list[Step]:
    return [steps[index] for steps in run.ranks.values()]


def _tensors(steps: Iterable[Step]) -> Iterator[TensorStep]:
    return (tensor for step in steps for tensor in step.tensors)
