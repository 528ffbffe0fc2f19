"""Reads prompts and responses back from the left-padded token ids that Ludwig stores."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from ludwig.utils import llm_utils

from fixkit import Finding
from fixkit.adapting import safety_net
from fixkit_ludwig import findings

Ids = list[int]

IGNORE_INDEX = -100

LEADING_PAD = 2**31 - 1
"""Stored in place of a text's first token if that is the pad token, to tell it from padding."""

NO_ID = -1
"""Given to Ludwig's functions as a special id, so that they find none and cut nothing."""


@dataclass(frozen=True)
class AddedIds:
    """The ids around a stored text. The cache key includes the names of these fields.

    Attributes:
        pad: The id that Ludwig pads with. The tokenizer fix may give the model another.
        before: What the tokenizer puts before every text, such as BOS.
        after: What it puts after every text.
    """

    pad: int
    before: Ids
    after: Ids

    @staticmethod
    def of(tokenizer: Any, notify: Callable[[Finding], None]) -> AddedIds:
        """Read them from the tokenizer as Ludwig loaded it."""
        before, after = [], []
        with safety_net(notify, "tokenizer", "the check of the tokens around a text"):
            backend = getattr(tokenizer, "backend_tokenizer", None)
            if backend is not None and (backend.truncation or backend.padding):
                tokenizer = copy.deepcopy(tokenizer)  # A call resets those, and they are saved.
            specials = set(tokenizer.all_special_ids)
            upper_half = range(tokenizer.vocab_size // 2, len(tokenizer))
            ordinary = [n for n in upper_half if n not in specials]
            sample = tokenizer(tokenizer.decode(ordinary[:8]), return_special_tokens_mask=True)
            ids, added = list(sample["input_ids"]), list(sample["special_tokens_mask"])
            start, end = added.index(0), len(added) - added[::-1].index(0)
            before, after = ids[:start], ids[end:]
        return AddedIds(tokenizer.pad_token_id or 0, before, after)


@dataclass(frozen=True)
class SampleReader:
    """Reads one sample's stored ids. Where a fix is off, it does that part as Ludwig does.

    Attributes:
        fix_tokenizer: Whether BOS and EOS are repaired.
        fix_collate: Whether padding and truncation are.
        single_bos: The key ``collate.single_bos``.
        own_prompts: Whether the model was trained on Ludwig's own prompts, and must get those.
    """

    tokenizer: Any
    added_ids: AddedIds
    notify: Callable[[Finding], None]
    fix_tokenizer: bool = False
    fix_collate: bool = False
    single_bos: bool = True
    own_prompts: bool = False

    def prompt(self, stored: Ids) -> Ids:
        """Return the prompt, as it is given to the model in training and in prediction."""
        if self.own_prompts:
            own = SampleReader(self.tokenizer, self.added_ids, self.notify).prompt(stored)
            quiet = dataclasses.replace(self, own_prompts=False, notify=lambda _: None)
            if own != quiet.prompt(stored):
                self.notify(findings.TRAINED_ON_CUT_PROMPTS)
            return own
        ids = self._text(stored, findings.PAD_IN_PROMPT)
        if not self.fix_tokenizer:
            return ids
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        if self.added_ids.before == [self.added_ids.pad] != ids[:1]:  # Stored without fixkit.
            if self.fix_collate:
                self.notify(findings.PAD_IN_PROMPT)
            ids = [self.added_ids.pad, *ids]
        # Two that the text itself has are the user's.
        if self.single_bos and self.added_ids.before == [bos] and ids[:2] == [bos, bos]:
            self.notify(findings.DOUBLE_BOS)
            ids = ids[1:]
        if self.added_ids.after == [eos] == ids[-1:]:
            self.notify(findings.EOS_IN_PROMPT)
            ids = ids[:-1]
        if not ids and (start := eos if bos is None else bos) is not None:
            self.notify(findings.EMPTY_PROMPT)
            ids = [start]
        return ids

    def response(self, stored: Ids) -> Ids:
        """Return the response without the EOS that closes it."""
        ids = self._text(stored, findings.PAD_IN_RESPONSE)
        if not self.fix_tokenizer:
            return ids
        before, eos = self.added_ids.before, self.tokenizer.eos_token_id
        start = len(before) if ids[: len(before)] == before else 0
        if start:
            self.notify(findings.BOS_IN_RESPONSE)
        ids = ids[start:]
        while eos in ids:
            last = len(ids) - 1 - ids[::-1].index(eos)
            if self.tokenizer.decode(ids[last + 1 :]).strip():  # A template may add a newline.
                break
            self.notify(findings.DOUBLE_EOS)
            ids = ids[:last]
        return ids

    def labels(self, stored: Ids) -> Ids:
        """Return the label tokens: the response and one EOS."""
        eos = self.tokenizer.eos_token_id
        return self.response(stored) + ([] if eos is None else [eos])

    def truncate(self, prompt: Ids, labels: Ids, limit: int) -> tuple[Ids, Ids]:
        """Cut a sample's end to ``limit`` tokens, as Ludwig does.

        Where that would leave no label token, the response can claim half of the limit.
        """
        if len(prompt) + len(labels) <= limit:
            return prompt, labels
        room = limit - len(prompt) if len(prompt) < limit else max(min(len(labels), limit // 2), 1)
        if len(labels) > room:
            self.notify(findings.LONG_RESPONSE)
        if len(prompt) > limit - room:
            self.notify(findings.LONG_PROMPT)
        return self.truncate_prompt(prompt, limit - room), labels[:room]

    def truncate_prompt(self, prompt: Ids, count: int) -> Ids:
        """Return ``count`` tokens at most: the prompt's BOS, if any, and then its end."""
        if len(prompt) <= count:
            return prompt
        starts = (self.tokenizer.bos_token_id, *self.added_ids.before[:1])
        head = prompt[:1] if prompt[0] in starts and count > 1 else []
        return head + prompt[len(prompt) - count + len(head) :]

    def _text(self, stored: Ids, if_pad_inside: Finding) -> Ids:
        pad, bos = self.added_ids.pad, self.tokenizer.bos_token_id
        if self.fix_collate:
            ids = stored[next((i for i, token in enumerate(stored) if token != pad), len(stored)) :]
            if ids[:1] == [LEADING_PAD]:
                ids[0] = pad
            if pad in ids:
                self.notify(if_pad_inside)
        else:
            ids = _remove_left_padding(
                [pad if token == LEADING_PAD else token for token in stored], pad, NO_ID
            )
        if not self.fix_tokenizer:
            return _remove_left_padding(ids, NO_ID, bos)
        if bos is None:
            self.notify(findings.NO_BOS)
        elif bos in ids and ids[0] != bos != pad:
            self.notify(findings.BEFORE_BOS)
        return ids


def special_ids(pad: int | None = NO_ID, bos: int | None = NO_ID, eos: int | None = None) -> Any:
    """Return what Ludwig's functions for padding take as a tokenizer."""
    return SimpleNamespace(pad_token_id=pad, bos_token_id=bos, eos_token_id=eos)


def pad_ids(sequences: list[Ids], fill: int, *, left: bool = True, width: int = 1) -> torch.Tensor:
    """Pad and stack into ``[B, width]``, or wider if one is longer."""
    width = max(width, *map(len, sequences))
    gaps = ([fill] * (width - len(ids)) for ids in sequences)
    pairs = zip(gaps, sequences, strict=True)
    return torch.tensor([gap + ids if left else ids + gap for gap, ids in pairs])


def _remove_left_padding(ids: Ids, pad: int, bos: int | None) -> Ids:
    tensor = torch.tensor(ids, dtype=torch.int64)
    return list(llm_utils.remove_left_padding(tensor, special_ids(pad, bos))[0].tolist())
