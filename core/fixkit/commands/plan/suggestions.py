"""Searches for the smallest changes that make a run fit."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fixkit.commands.plan.estimate import Estimator
from fixkit.commands.plan.options import Setup
from fixkit.errors import FixkitError

_MAX_SUGGESTIONS = 3
_LORA_RANK = 16
_BF16 = "bf16 weights (--precision bf16-true)"


@dataclass(frozen=True)
class Change:
    """One thing to do differently.

    Attributes:
        text: What to do, with the option or the config key that says it.
        cost: How far it moves the run from the one that was asked for: 1 or 2 leave the result as
            it is, 3 and more change the arithmetic, and 6 and more change what is learned.
        values: New fields of the ``Setup``, or of its ``Fixes``.
    """

    text: str
    cost: int
    values: dict[str, Any] = field(hash=False)


@dataclass(frozen=True)
class Suggestion:
    """Changes that together fit, and the bytes that a device then needs."""

    changes: list[str]
    total: int


def find_suggestions(estimator: Estimator, setup: Setup) -> list[Suggestion]:
    """Return the cheapest sets of changes that fit. Each needs all of its changes."""
    search = _Search(estimator, setup)
    options = list(_possible_changes(setup))
    found: list[Sequence[Change]] = []
    for changes in _subsets(options):
        if not found and len(changes) > 2 and (search.total(options) or 0) > setup.memory:
            break  # All of them together are not enough, so no need to trace each choice.
        if len(found) < _MAX_SUGGESTIONS and not any({*known} <= {*changes} for known in found):
            found += [changes] if search.fits(changes) else []
    if found:
        return [search.suggestion(search.with_largest_batch(changes)) for changes in found]

    # Nothing fits on these devices at this length, so ask for more of one or less of the other.
    usable = [change for change in options if search.total([change]) is not None]
    same_result = [change for change in usable if change.cost < 3]
    fallbacks = ((same_result, _more_devices), (usable, _more_devices), (usable, _shorter_lengths))
    fitting = (tuple(search.first_to_fit(others, steps(setup))) for others, steps in fallbacks)
    return [search.suggestion(changes) for changes in dict.fromkeys(fitting) if changes]


class _Search:
    def __init__(self, estimator: Estimator, setup: Setup) -> None:
        self._estimator = estimator
        self._setup = setup

    def total(self, changes: Sequence[Change]) -> int | None:
        """Return the total, or a bound of it that is already too much. None if not possible."""
        setup = _changed(self._setup, changes)
        try:
            bound = self._estimator.lower_bound(setup)
            return bound if bound > setup.memory else self._estimator.estimate(setup).total
        except FixkitError:  # The model has no checkpointing, say, or peft is not installed.
            return None

    def fits(self, changes: Sequence[Change]) -> bool:
        total = self.total(changes)
        return total is not None and total <= self._setup.memory

    def suggestion(self, changes: Sequence[Change]) -> Suggestion:
        texts = [change.text for change in changes]
        setup = _changed(self._setup, changes)
        if _BF16 in texts and setup.lora is None:  # Adapters are fp32, and lose no updates.
            key = f"precision.bf16_updates: {setup.fixes.bf16_updates}"
            texts[texts.index(_BF16)] = f"{_BF16[:-1]}, {key})"
        return Suggestion(texts, self._estimator.estimate(setup).total)

    def with_largest_batch(self, changes: Sequence[Change]) -> Sequence[Change]:
        others = [change for change in changes if "batch" not in change.values]
        sizes = [size for size in range(2, self._setup.batch) if self._setup.batch % size == 0]
        for size in sizes if len(others) < len(changes) else ():
            if not self.fits(larger := [*others, _batch(self._setup, size)]):
                break
            changes = larger
        return changes

    def first_to_fit(self, others: Sequence[Change], steps: Iterator[Change]) -> Sequence[Change]:
        """Return the first of ``steps`` that fits, with as few of ``others`` as it needs."""
        for step in steps:
            kept = [change for change in others if not change.values.keys() & step.values.keys()]
            if self.fits([*kept, step]):
                for change in sorted(kept, key=lambda change: -change.cost):
                    rest = [other for other in kept if other is not change]
                    kept = rest if self.fits([*rest, step]) else kept
                return [*kept, step]
        return []


def _possible_changes(setup: Setup) -> Iterator[Change]:
    fixes, adam = setup.fixes, setup.optimizer in ("adamw", "adamw-fused")
    if not fixes.chunked:
        yield Change("Turn the loss fix on (loss: true)", 1, {"chunked": True})
    if setup.optimizer == "adamw":
        yield Change("Fused AdamW (--optimizer adamw-fused)", 1, {"optimizer": "adamw-fused"})
    if setup.devices > setup.shards:
        yield Change("Shard with FSDP (--sharding fsdp)", 1, {"sharding": "fsdp"})
    if not setup.checkpointing:
        yield Change("Gradient checkpointing (--checkpointing)", 2, {"checkpointing": True})
    if setup.batch > 1:
        yield _batch(setup, 1)
    if adam and fixes.optimizer_state == "keep":
        text = "8-bit optimizer state (precision.optimizer_state: 8bit)"
        yield Change(text, 3, {"optimizer_state": "8bit"})
    if setup.precision == "fp32":
        yield Change("Mixed precision (--precision bf16-mixed)", 3, {"precision": "bf16-mixed"})
    if setup.precision != "bf16-true" or fixes.bf16_updates == "fp32":
        rounding = "stochastic" if setup.optimizer.startswith("adamw") else "keep"
        yield Change(_BF16, 4, {"precision": "bf16-true", "bf16_updates": rounding})
    if setup.lora is None:
        yield Change(f"LoRA (--lora {_LORA_RANK})", 6, {"lora": _LORA_RANK})


def _batch(setup: Setup, size: int) -> Change:
    steps = setup.accumulation * setup.batch // size
    text = f"Smaller batches, accumulated (--batch {size} --accumulation {steps})"
    return Change(text, 2, {"batch": size, "accumulation": steps})


def _more_devices(setup: Setup) -> Iterator[Change]:
    for count in (setup.devices << doublings for doublings in range(1, 7)):
        text = f"More devices, with FSDP (--devices {count} --sharding fsdp)"
        yield Change(text, 8, {"devices": count, "sharding": "fsdp"})


def _shorter_lengths(setup: Setup) -> Iterator[Change]:
    length = setup.length
    while (length := length // 2) >= 128:
        yield Change(f"Shorter rows (--length {length})", 8, {"length": length})


def _subsets(options: Sequence[Change]) -> list[tuple[Change, ...]]:
    sizes = range(1, len(options) + 1)
    subsets = (subset for size in sizes for subset in itertools.combinations(options, size))
    return sorted(subsets, key=lambda subset: sum(change.cost for change in subset))


def _changed(setup: Setup, changes: Sequence[Change]) -> Setup:
    values = {key: value for change in changes for key, value in change.values.items()}
    settings = {key: values.pop(key) for key in list(values) if hasattr(setup.fixes, key)}
    return dataclasses.replace(setup, fixes=dataclasses.replace(setup.fixes, **settings), **values)
