"""How far apart rounding can put two runs, and when a run that makes no step is given up."""

from collections.abc import Iterable

MOST_SKIPPED = 40
"""Steps in a row that a gradient scaler skips. By then it has halved its scale to nothing."""

MOST_BACKWARD_PASSES = 2048
"""Backward passes with no optimizer step."""

TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "bf16": 4e-2}
"""The relative distance of two gradients that is put down to rounding. Half precision gets ten
times its unit roundoff, which a backward pass meets in every layer."""


def coarsest(precisions: Iterable[str]) -> str:
    """Return the precision with the fewest digits."""
    return max(precisions, key=TOLERANCES.__getitem__, default="fp32")
