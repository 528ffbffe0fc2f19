"""Turns Ludwig's stored rows, which are padded on the left, back into prompts and targets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from ludwig.utils import llm_utils

from fixkit import Config, Finding
from fixkit_ludwig import notes

Ids = list[int]

LEADING_PAD = 2**31 - 1
"""Stored in place of a text's first token if that is the pad token, to tell it from padding."""

NO_ID = -1
"""Given to Ludwig's functions as a special id, so that they find none and cut nothing."""


@dataclass(frozen=True)
class Frame:
    """What is around a text in a stored row.

    Attributes:
        pad: The id that Ludwig pads with. The tokenizer fix may give the model another.
        before: What the tokenizer puts before every text, such as BOS.
        after: What it puts after every text.
    """

    pad: int
    before: Ids
    after: Ids

    @staticmethod
    def of(tokenizer: Any) -> Frame:
        """Read it from the tokenizer as Ludwig loaded it."""
        specials = set(tokenizer.all_special_ids)
        ordinary = [
            n for n in range(tokenizer.vocab_size // 2, len(tokenizer)) if n not in specials
        ]
        sample = tokenizer(tokenizer.decode(ordinary[:8]), return_special_tokens_mask=True)
        ids, added = list(sample["input_ids"]), list(sample["special_tokens_mask"])
        start, end = added.index(0), len(added) - added[::-1].index(0)
        return Frame(tokenizer.pad_token_id or 0, ids[:start], ids[end:])


@dataclass(frozen=True)
class Reader:
    """Reads stored rows. Where a fix is off, it does that part as Ludwig does."""

    tokenizer: Any
    frame: Frame
    config: Config
    say: Callable[[Finding], None]

    def prompt(self, row: Ids) -> Ids:
        """Return the prompt, as it is given to the model in training and in prediction."""
        ids = self._text(row, notes.PAD_IN_PROMPT)
        if not self.config.tokenizer.enabled:
            return ids
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if self.frame.before == [self.frame.pad] != ids[:1]:  # Stored without fixkit.
            ids = [self.frame.pad, *ids]
        while ids[:2] == [bos, bos]:
            self.say(notes.DOUBLE_BOS)
            ids = ids[1:]
        if self.frame.after == [eos] == ids[-1:]:
            self.say(notes.EOS_IN_PROMPT)
            ids = ids[:-1]
        if not ids and (start := eos if bos is None else bos) is not None:
            self.say(notes.EMPTY_PROMPT)
            ids = [start]
        return ids

    def answer(self, row: Ids) -> Ids:
        """Return the target without the EOS that closes it."""
        ids = self._text(row, notes.PAD_IN_TARGET)
        if not self.config.tokenizer.enabled:
            return ids
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        before = self.frame.before
        start = len(before) if ids[: len(before)] == before else 0
        # Where the tokenizer adds none, BOS may open a turn of the chat, and so is text.
        while bos in before and ids[start : start + 1] == [bos]:
            start += 1
        if start:
            self.say(notes.BOS_IN_TARGET)
        ids = ids[start:]
        while eos in ids:
            last = len(ids) - 1 - ids[::-1].index(eos)
            if self.tokenizer.decode(ids[last + 1 :]).strip():  # A template may add a newline.
                break
            self.say(notes.DOUBLE_EOS)
            ids = ids[:last]
        return ids

    def target(self, row: Ids) -> Ids:
        """Return the tokens that are trained."""
        eos = self.tokenizer.eos_token_id
        return self.answer(row) + ([] if eos is None else [eos])

    def fit(self, prompt: Ids, target: Ids, limit: int) -> tuple[Ids, Ids]:
        """Cut a row to ``limit`` tokens. Each part can claim half, and what the other leaves."""
        if len(prompt) + len(target) <= limit:
            return prompt, target
        room = max(limit - len(prompt), min(len(target), limit // 2), 1)
        if len(target) > room:
            self.say(notes.LONG_TARGET)
        if len(prompt) > limit - room:
            self.say(notes.CROWDED)
        return self.end_of(prompt, limit - room), target[:room]

    def end_of(self, prompt: Ids, count: int) -> Ids:
        """Return ``count`` tokens at most: the prompt's end, after the BOS that it starts with."""
        if len(prompt) <= count:
            return prompt
        starts = (self.tokenizer.bos_token_id, *self.frame.before[:1])
        head = prompt[:1] if prompt[0] in starts and count > 1 else []
        return head + prompt[len(prompt) - count + len(head) :]

    def _text(self, row: Ids, if_pad_inside: Finding) -> Ids:
        pad, bos = self.frame.pad, self.tokenizer.bos_token_id
        if self.config.collate.enabled:
            ids = row[next((i for i, token in enumerate(row) if token != pad), len(row)) :]
            if ids[:1] == [LEADING_PAD]:
                ids[0] = pad
            if pad in ids:
                self.say(if_pad_inside)
        else:
            ids = _stock_cut([pad if token == LEADING_PAD else token for token in row], pad, NO_ID)
        if not self.config.tokenizer.enabled:
            return _stock_cut(ids, NO_ID, bos)
        if bos is None:
            self.say(notes.NO_BOS)
        elif bos in ids and ids[0] != bos != pad:
            self.say(notes.BEFORE_BOS)
        return ids


def special_ids(pad: int | None = NO_ID, bos: int | None = NO_ID, eos: int | None = None) -> Any:
    """Return what Ludwig's functions for padding take as a tokenizer."""
    return SimpleNamespace(pad_token_id=pad, bos_token_id=bos, eos_token_id=eos)


def padded(rows: list[Ids], fill: int, *, left: bool = True, width: int = 1) -> torch.Tensor:
    """Stack rows into ``[B, width]``, or wider if one is longer."""
    width = max(width, *map(len, rows))
    gaps = ([fill] * (width - len(row)) for row in rows)
    return torch.tensor([g + r if left else r + g for g, r in zip(gaps, rows, strict=True)])


def _stock_cut(ids: Ids, pad: int, bos: int | None) -> Ids:
    row = torch.tensor(ids, dtype=torch.int64)
    return list(llm_utils.remove_left_padding(row, special_ids(pad, bos))[0].tolist())
