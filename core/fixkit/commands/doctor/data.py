"""Runs the label checks on a data file, and shows one of its samples."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fixkit.commands.doctor.data_file import read_rows
from fixkit.commands.doctor.tokens import MARK, show_sample
from fixkit.commands.page import Page
from fixkit.common.chat_template import ASSISTANT, Message, text_of
from fixkit.common.text import listed, plural
from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat import alpaca
from fixkit.fixes.collate.chat.batch import as_mapping
from fixkit.fixes.collate.chat.encode import as_messages, source_of
from fixkit.fixes.collate.chat.messages import CALL_ROLE, is_conversation, read_json, read_messages
from fixkit.fixes.collate.collator import Collator
from fixkit.fixes.collate.fields import IDS, IGNORE, LABELS, LOSS_MASKS, MASK, TEXT_COLUMNS
from fixkit.fixes.collate.labels import problems
from fixkit.fixes.collate.labels.expected import Expected, read_expected
from fixkit.fixes.collate.labels.no_eos import EosCheck
from fixkit.fixes.collate.model_info import read_model_info
from fixkit.fixes.collate.samples import as_tensor, is_integer

_MOST_SAMPLES = 20_000
_SHOWN_TURNS, _SHOWN_TEXT = 8, 400
_LISTS = (IDS, MASK, LABELS, *LOSS_MASKS)
_QUESTIONS = ("instruction", "prompt", "question", "query", "input", "source", "problem", "user")
_ANSWERS = ("output", "completion", "response", "answer", "target", "chosen", "solution", ASSISTANT)
_COLUMNS = {*TEXT_COLUMNS, *_LISTS, *_QUESTIONS, *_ANSWERS, "label"}
_ROLES = {"system", "developer", "user", ASSISTANT, CALL_ROLE, "tool", "ipython", "text"}
_ANY_CAUSAL_LM = Expected("a causal LM", "causal", False, None, None, None, frozenset())


@dataclass
class _Problem:
    """One kind of problem, as the first sample that has it shows it."""

    line: int
    message: str
    is_fatal: bool
    count: int = 1


def show_data(page: Page, path: Path, tokenizer: Any, model: nn.Module | None) -> bool:
    """Print what is wrong with the file, and a sample. Return False if a run would stop on it."""
    page.heading(f"Data {path}")
    check, count = _Check(tokenizer, model), 0
    try:
        for count, (line, row) in enumerate(read_rows(path.expanduser(), _COLUMNS), 1):
            if count <= _MOST_SAMPLES:
                check(line, row)
        if not count:
            raise FixkitError("It has no samples. Check the path.")
    except FixkitError as error:
        page.paragraph(str(error), "red", label="  ")
        return False
    checked = f", of which the first {_MOST_SAMPLES:,} were checked" * (count > _MOST_SAMPLES)
    page.paragraph(f"{plural(count, 'sample')}{checked}.", label="  ")
    if tokenizer is None:
        note = "Nothing was tokenized. Name a MODEL with a tokenizer to check the tokens too."
        page.paragraph(note, label="  ")
    for found in check.problems.values():
        more = f" and {found.count - 1:,} more" * (found.count > 1)
        label, style = ("  error    ", "red") if found.is_fatal else ("  warning  ", "yellow")
        page.paragraph(f"Line {found.line:,}{more}: {found.message}", style, label=label)
    if not check.problems:
        page.paragraph("No problem was found.", "green", label="  ")
    if check.first is not None:
        _show_first(page, *check.first, tokenizer, check.info.encoder_decoder)
    return not any(found.is_fatal for found in check.problems.values())


class _Check:
    """Collates each sample alone, and keeps the problems and the first sample that can be used."""

    def __init__(self, tokenizer: Any, model: nn.Module | None) -> None:
        self.info = read_model_info(tokenizer, model)
        self.problems: dict[str, _Problem] = {}
        self.first: tuple[int, Mapping[str, Any], Any] | None = None
        self._tokenizer = tokenizer
        self._collate = Collator(tokenizer, model=model, max_length=2**31)
        self._model = (model is not None and read_expected(model, tokenizer)) or _ANY_CAUSAL_LM
        self._eos = EosCheck(self.info, tokenizer)
        self._line = 0

    def __call__(self, line: int, row: Any) -> None:
        self._line, batch = line, None
        try:
            sample = self._sample(row)
            turns = [] if IDS in sample else _turns(sample)
            if IDS in sample or self._tokenizer is not None:
                batch = self._batch(sample)
        except FixkitError as error:
            self._add(str(error).removeprefix("Sample 0: "), is_fatal=True)
            return
        for role in {turn["role"] for turn in turns} - _ROLES:
            self._add(f"The role {role[:40]!r} is unknown, and is not trained. Check its spelling.")
        answers = [turn for turn in turns if _is_trained(turn)]
        if turns and not any(text_of(turn).strip() or "tool_calls" in turn for turn in answers):
            self._add("It has no answer to train on. Give it one, or drop it.")
        elif batch is not None:
            self._check_tokens(batch, is_text=IDS not in sample)
        self.first = self.first or (line, sample, batch)

    def _sample(self, row: Any) -> dict[str, Any]:
        """Return a row under the names that ``Collator`` reads, and say if it had others."""
        given = as_mapping(row)
        if not given:
            raise FixkitError("It is no sample. Give it named columns, such as 'messages'.")
        sample = {key.strip().lower(): value for key, value in given.items()}
        if renamed := [key for key in given if key not in sample and key.lower() in _COLUMNS]:
            self._add(f"fixkit.Collator reads only lower-case names. Rename {_names(renamed)}.")
        for key in (key for key in _LISTS if isinstance(sample.get(key), str) and IDS in sample):
            sample[key] = read_json(sample[key], key)
        if sample.get(IDS) is not None:
            return {key: sample[key] for key in _LISTS if sample.get(key) is not None}
        sample.pop(IDS, None)
        if "prompt" not in sample and is_conversation(sample.get("chosen")):
            self._add("It is a preference pair. Only 'chosen' is checked, as 'messages'.")
            sample["messages"] = sample["chosen"]
        if sample.get("text") == "" and alpaca.is_alpaca(sample):  # A blank cell.
            del sample["text"]
        if (source := source_of(sample)) is not None:
            has_class = any(sample.pop(key, None) not in (None, "") for key in ("label", LABELS))
            return {**sample, "label": 0} if has_class and source == "text" else sample
        return self._renamed(sample)

    def _renamed(self, sample: dict[str, Any]) -> dict[str, Any]:
        keys = _pair_in(sample)
        question, answer = map(sample.pop, keys)
        is_text = isinstance(question, str) and not isinstance(answer, list)
        names = ("instruction", "output") if is_text else ("prompt", "completion")
        sample.update(zip(names, (question, answer), strict=True))
        if keys == ("prompt", "completion") or answer is None or source_of(sample) is None:
            raise FixkitError(f"Its {keys[0]!r} or {keys[1]!r} is not text. Correct it.")
        self._add(
            f"{keys[0]!r} is read as the prompt, and {keys[1]!r} as the answer. For "
            f"fixkit.Collator, name them {names[0]!r} and {names[1]!r}."
        )
        return sample

    def _batch(self, sample: Mapping[str, Any]) -> Any:
        for key in sample if IDS in sample else ():
            values = as_tensor(sample[key])
            ranks = (0, 1) if key == LABELS else (1,)  # One label is a class.
            is_mask = values is not None and values.dtype is torch.bool and key not in (IDS, LABELS)
            if values is None or not (is_mask or is_integer(values)) or values.ndim not in ranks:
                raise FixkitError(f"Its {key!r} is not a list of whole numbers. Correct it.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            batch = self._collate([sample])
        for note in (str(warning.message) for warning in caught):
            # The Collator's running totals are counted here instead.
            if note.startswith("fixkit: ") and "of the first" not in note:
                self._add(note.removeprefix("fixkit: "))
        return batch

    def _check_tokens(self, batch: Any, *, is_text: bool) -> None:
        ids, labels, limit = batch[IDS], batch.get(LABELS), self.info.max_positions
        if labels is not None and labels.ndim == 1:  # A class, for another head than doctor built.
            batch = {key: value for key, value in batch.items() if key != LABELS}
        elif labels is None and not is_text:
            self._add("It has no 'labels', so the collator must make them from 'input_ids'.")
            batch = {**batch, LABELS: ids}
        elif labels is not None and (labels == IGNORE).all():
            self._add("All its labels are -100, so nothing is learned from it. Check its answer.")
        if is_text and limit is not None and ids.shape[1] > limit:
            seen = f"It has {ids.shape[1]:,} tokens, and the model's context is {limit:,}."
            self._add(f"{seen} fixkit.Collator cuts off its end. Shorten it.", "too long")
            return
        for found in problems.fatal_problems(batch, self._model):
            self._add(found.message, found.topic, is_fatal=True)
        pad_id = IGNORE if self._tokenizer is None else self.info.pad_id
        for found in problems.silent_problems(batch, self._model, pad_id):
            self._add(found.message, found.topic)
        if not is_text and (unended := self._eos(batch)) is not None:
            self._add(unended.message)

    def _add(self, message: str, topic: str = "", *, is_fatal: bool = False) -> None:
        key = topic or "".join(letter for letter in message if not letter.isdigit())
        if key in self.problems:
            self.problems[key].count += 1
        elif len(self.problems) < 20 or is_fatal > any(p.is_fatal for p in self.problems.values()):
            self.problems[key] = _Problem(self._line, message, is_fatal)


def _pair_in(sample: Mapping[str, Any]) -> tuple[str, str]:
    """Return the columns that hold a prompt and its answer under other names."""
    for key in ("messages", "conversations", "conversation"):
        if key in sample:
            read_messages(sample[key], key)  # It says what is wrong with them.
    question, answer = (
        next((k for k in keys if k in sample), "") for keys in (_QUESTIONS, _ANSWERS)
    )
    if question and answer:
        return question, answer
    raise FixkitError(
        f"Its columns are {_names(list(sample))}. Give it text under 'messages', 'instruction' and "
        "'output', 'prompt' and 'completion', or 'text'; or give it 'input_ids'."
    )


def _names(keys: list[str]) -> str:
    return listed(repr(key[:40]) for key in keys)


def _turns(sample: Mapping[str, Any]) -> list[Message]:
    key = source_of(sample) or "text"
    if key == "text":
        return [{"role": "text", "content": sample[key]}]
    if key == alpaca.INSTRUCTION:
        return alpaca.alpaca_messages(sample)
    if key != "completion":
        return read_messages(sample[key], key)
    prompt = [{**turn, "weight": 0} for turn in as_messages(sample, "prompt", "user")]
    return prompt + as_messages(sample, key, ASSISTANT)


def _is_trained(turn: Message) -> bool:
    return turn["role"] in (ASSISTANT, CALL_ROLE, "text") and turn.get("weight") != 0


def _show_first(
    page: Page, line: int, sample: Mapping[str, Any], batch: Any, tokenizer: Any, has_encoder: bool
) -> None:
    if tokenizer is not None:
        page.heading(f"The sample on line {line:,} ({MARK} marks a trained token)")
        show_sample(page, tokenizer, batch, has_encoder=has_encoder)
        return
    page.heading(f"The sample on line {line:,}")
    for label, text, style in _lines(sample):
        cut = f"{text[:_SHOWN_TEXT]} [... {len(text) - _SHOWN_TEXT:,} more ...]"
        page.paragraph(text if len(text) <= _SHOWN_TEXT else cut, style, label=f"  {label[:13]:14}")


def _lines(sample: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    if IDS in sample:
        yield from ((key, str(value), "") for key, value in sample.items())
        return
    for turn in _turns(sample)[:_SHOWN_TURNS]:
        text = text_of(turn) or str(turn.get("tool_calls", "(empty)"))
        yield turn["role"], text, "green" if _is_trained(turn) else ""
