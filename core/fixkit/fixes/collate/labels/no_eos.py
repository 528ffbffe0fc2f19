"""Finds text to which no EOS was appended, so that nothing teaches the model to stop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fixkit.common.datasets import is_stored
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, MASK
from fixkit.fixes.collate.labels.shift import label_shift
from fixkit.fixes.collate.model_info import ModelInfo, text_tokenizer
from fixkit.fixes.collate.samples import as_matrix, as_tensor, members
from fixkit.report.finding import Finding

SETTING = "collate.expect_eos"
SAMPLES = 8
"""How many samples without an EOS get a warning. Half do, if more were read ahead."""

_READ_AHEAD = 256
_NEAR = 2
"""A template may write this many tokens, such as a newline, beside its end-of-turn token."""


class EosCheck:
    """Counts the first training samples, until one ends in EOS or in another special token.

    Unpadded samples of one length are pieces of a longer text, which need no EOS. It pickles.

    Args:
        info: What is known of the model.
        tokenizer: Its tokenizer. Without one, nothing says that the ids are text.
        datasets: Where these are stored as ids, an EOS in their first samples ends the check.
    """

    def __init__(self, info: ModelInfo, tokenizer: Any, datasets: Iterable[Any] = ()) -> None:
        tokenizer = text_tokenizer(tokenizer)
        added: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
        others = {getattr(tokenizer, f"{role}_token_id", None) for role in ("bos", "unk")}
        special = {number for token, number in added.items() if token.strip()} - others
        self._ends = special | info.eos_ids
        self._info = info
        self._lengths: list[int] = []
        self._longest = 0
        stored = [data for data in datasets if is_stored(data)]
        has_ids = [len(data) and IDS in (members(data[0]) or ()) for data in stored]
        self._needed = SAMPLES // 2 if any(has_ids) else SAMPLES
        is_generated = not (info.masked_lm or info.encoder_only)
        self.done = not is_generated or getattr(tokenizer, "eos_token_id", None) is None
        self.done = self.done or any(map(self._has_eos, stored))

    def __call__(self, batch: Mapping[str, Any]) -> Finding | None:
        """Count a batch. Return the warning once enough samples have no EOS."""
        lengths = None if self.done else self._open_lengths(batch)
        if lengths is None:
            self.done = True
            return None
        width = batch[LABELS].shape[1]
        is_padded = any(4 * length < 3 * width for length in lengths)
        if is_padded or len(lengths) == 1 or len(set(lengths)) > 1:
            self._lengths += lengths
            self._longest = max(self._longest, *lengths, width * is_padded)
        count = len(self._lengths)
        shorter = count - self._lengths.count(self._longest)
        if count < self._needed or shorter < max(3, count / 4):
            return None
        self.done = True
        seen = "No sample ends in EOS: none of the first ones has an EOS in its labels."
        done = (
            "The model will never learn to stop. Append tokenizer.eos_token to each text. If that "
            f"is meant, set `{SETTING}: false`."
        )
        return Finding("collate", "warning", seen, done, SETTING, "no eos")

    def _open_lengths(self, batch: Mapping[str, Any]) -> list[int] | None:
        """Return the samples' lengths. None if one has an end, or the labels are not text."""
        ids, labels, mask = (as_matrix(batch.get(key)) for key in (IDS, LABELS, MASK))
        if self._info.encoder_decoder and labels is not None:
            ids, mask = labels, labels != IGNORE
        if ids is None or labels is None or ids.shape != labels.shape:
            return None
        pad = self._info.pad_id  # Where it is trained, it separates documents.
        is_text = (ids != pad) | (labels == pad) | (pad in self._info.eos_ids)
        mask = is_text if mask is None or mask.shape != ids.shape else is_text & (mask != 0)
        if label_shift(ids, labels, mask) is None:
            return None
        lengths = []
        for tokens, own, real in zip(ids, labels, mask, strict=True):
            tokens, own = tokens[real], own[real]
            trained = torch.nonzero(own[1:] != IGNORE).flatten() + 1  # The first may be a BOS.
            if len(trained) <= _NEAR:  # It names a class, or its answer was cut off.
                continue
            last = int(trained[-1])
            tail = [*tokens[last - _NEAR : last + _NEAR + 1].tolist(), int(own[last])]
            if self._ends.intersection(tail) or self._info.eos_ids & set(own[1:].tolist()):
                return None
            lengths.append(len(tokens))
        return lengths

    def _has_eos(self, data: Any) -> bool:
        """Whether a stored sample ends in EOS. Of a document in pieces, only the last one does."""
        for index in range(0 if self._info.encoder_decoder else min(len(data), _READ_AHEAD)):
            sample = data[index]
            ids = as_tensor(sample.get(IDS)) if isinstance(sample, Mapping) else None
            if ids is None or ids.ndim != 1:
                return False
            if (mask := as_tensor(sample.get(MASK))) is not None and mask.shape == ids.shape:
                ids = ids[mask != 0]
            if self._info.eos_ids.intersection(ids[-1:].tolist()):
                return True
        return False
