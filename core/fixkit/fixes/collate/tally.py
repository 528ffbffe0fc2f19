"""Counts what a ``Collator`` has cut, over all the workers of a loader, and reports it."""

import contextlib
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from fixkit.errors import FixkitError
from fixkit.fixes.collate.notices import Notices, in_trainer

_WORKERS = 256
_PATIENCE = 256
"""After this many samples without one target, a data set is taken to have none."""


class Counts(NamedTuple):
    """Totals over the samples that were tokenized or had a ``max_length`` to keep to.

    Attributes:
        samples: How many there were. Each counts once an epoch.
        truncated: How many were cut.
        tokens_lost: The tokens that were cut off.
        without_target: How many have labels, but none that is trained.
    """

    samples: int
    truncated: int
    tokens_lost: int
    without_target: int


class Tally:
    """Running ``Counts``. Each worker adds to a row of its own, in memory that they share."""

    def __init__(self, *, shared: bool) -> None:
        self._rows = torch.zeros(_WORKERS + 1, len(Counts._fields), dtype=torch.long, device="cpu")
        if shared:
            with contextlib.suppress(RuntimeError):  # Where there is none, each counts alone.
                self._rows.share_memory_()

    @property
    def counts(self) -> Counts:
        return Counts(*self._rows.sum(0).tolist())

    def add(
        self, lost: list[int], without_target: int, length: int | None, notices: Notices
    ) -> None:
        """Count one batch, whose samples have lost these numbers of tokens."""
        worker = get_worker_info()
        new = Counts(len(lost), sum(map(bool, lost)), sum(lost), without_target)
        row = 0 if worker is None else 1 + worker.id % _WORKERS
        self._rows[row] += self._rows.new_tensor(new)
        total = self.counts
        if new.truncated:
            notices.warn(
                f"{total.truncated:,} of the first {total.samples:,} samples were truncated to "
                f"{length:,} tokens, and lost {total.tokens_lost:,} in all.",
                "Raise the Collator's max_length, or shorten them. Its counts keep the totals.",
                topic="truncation",
            )
        if not new.without_target:
            return
        seen = f"{total.without_target:,} of the first {total.samples:,} samples have no target."
        advice = "Check that each has an answer, and that max_length does not cut it off."
        # A trainer knows whether a loader is for training, and can look at all of its data.
        if total.without_target == total.samples >= _PATIENCE and not in_trainer():
            raise FixkitError(f"{seen} {advice}")
        notices.warn(seen, advice, topic="samples without a target")
