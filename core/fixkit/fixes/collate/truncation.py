"""Truncates a ``Collator``'s samples, and counts the losses over all DataLoader workers."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from fixkit.errors import FixkitError
from fixkit.fixes.collate.columns import (
    Columns,
    is_per_token,
    per_token_keys,
    slice_samples,
    token_tensor,
)
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK
from fixkit.fixes.collate.model_info import ModelInfo
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.reporting import Reporter, in_trainer
from fixkit.fixes.collate.samples import depth

_WORKERS = 256
_MAX_EMPTY_SAMPLES = 256
"""After this many samples without any label token, the data set is assumed to have none."""


def truncated(columns: Columns, info: ModelInfo, length: int) -> tuple[Columns, list[int]]:
    """Truncate each sample to ``length`` tokens. Also return how many each one lost."""
    texts = [IDS]
    keys = per_token_keys(columns)
    if info.encoder_decoder and LABELS in columns and all(map(depth, columns[LABELS])):
        texts.append(LABELS)
        keys = list(dict.fromkeys([*keys, LABELS]))
    lost = [
        sum(max(0, len(columns[key][index]) - length) for key in texts)
        for index in range(len(columns[IDS]))
    ]
    cuts = {index: slice(length) for index, count in enumerate(lost) if count}
    if cuts and is_per_token(columns, MASK):  # A sample's own padding does not count as lost.
        for index in cuts:
            lost[index] -= int((token_tensor(columns, MASK, index)[length:] == 0).sum())
    return slice_samples(columns, cuts, keys), lost


def with_closing_token(cut: Columns, whole: Columns, token: int | None) -> Columns:
    """Put back the token that ends an encoder's input, such as ``[SEP]``, where it was cut off."""
    pairs = zip(cut[IDS], whole[IDS], strict=True)
    return {**cut, IDS: [[*ids[:-1], token] if own[-1] == token else ids for ids, own in pairs]}


def count_without_labels(columns: Columns, shifted: bool) -> int:
    """Count the samples whose labels are all -100. If ``shifted``, the first label is unused."""
    return sum(
        isinstance(labels, list) and labels[shifted:].count(IGNORE) == len(labels[shifted:])
        for labels in map(_as_list, columns.get(LABELS, ()) if IDS in columns else ())
    )


class Counts(NamedTuple):
    """Totals over the samples that were tokenized or had a ``max_length`` to keep to.

    Attributes:
        samples: How many there were. Each counts once an epoch.
        truncated: How many were truncated.
        tokens_lost: The tokens that were cut off.
        without_target: How many have no label token: all their labels are -100.
    """

    samples: int
    truncated: int
    tokens_lost: int
    without_target: int


class SampleCounter(RenamedAttributes):
    """Running ``Counts`` in shared memory, ``[workers + 1, 4]``, so that no lock is needed."""

    def __init__(self, *, shared: bool) -> None:
        self._totals = torch.zeros(
            _WORKERS + 1, len(Counts._fields), dtype=torch.long, device="cpu"
        )
        if shared:
            with contextlib.suppress(RuntimeError):  # Without shared memory, workers count alone.
                self._totals.share_memory_()

    @property
    def counts(self) -> Counts:
        return Counts(*self._totals.sum(0).tolist())

    def add(self, lost: list[int], unlabelled: int, length: int | None, reporter: Reporter) -> None:
        """Count one batch, whose samples have lost these numbers of tokens."""
        worker = get_worker_info()
        new = Counts(len(lost), sum(map(bool, lost)), sum(lost), unlabelled)
        slot = 0 if worker is None else 1 + worker.id % _WORKERS
        self._totals[slot] += self._totals.new_tensor(new)
        total = self.counts
        if new.truncated:
            reporter.warn(
                f"{total.truncated:,} of the first {total.samples:,} samples were truncated to "
                f"{length:,} tokens, and lost {total.tokens_lost:,} in all.",
                "Raise the Collator's max_length, or shorten them. Its counts keep the totals.",
                topic="truncation",
            )
        if not new.without_target:
            return
        seen = (
            f"{total.without_target:,} of the first {total.samples:,} samples have no label tokens."
        )
        advice = "Check that each has an answer, and that max_length does not cut it off."
        # A trainer knows whether a loader is for training, and can look at all of its data.
        if total.without_target == total.samples >= _MAX_EMPTY_SAMPLES and not in_trainer():
            raise FixkitError(f"{seen} {advice}")
        reporter.warn(seen, advice, topic="samples without a target")


def _as_list(value: Any) -> Any:
    tolist: Callable[[], Any] | None = getattr(value, "tolist", None)
    return value if tolist is None else tolist()
