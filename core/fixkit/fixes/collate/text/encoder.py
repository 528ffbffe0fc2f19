"""Turns one row of text into ``input_ids`` and ``labels``."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import Facts, text_tokenizer
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS
from fixkit.fixes.collate.notices import Notices
from fixkit.fixes.collate.text.messages import ASSISTANT, Message, read_json, read_messages
from fixkit.fixes.collate.text.rows import Row, source_of
from fixkit.fixes.collate.text.template import Template
from fixkit.fixes.collate.text.turns import Span, Turns

Tokens = dict[str, list[int]]


class Encoder:
    """Tokenizes rows for one tokenizer and model.

    Attributes:
        terminators: The ids with which the templates that were used end a conversation.
    """

    def __init__(self, holder: Any, facts: Facts, notices: Notices) -> None:
        self._holder, self._facts, self._notices = holder, facts, notices
        self._tokenizer = text_tokenizer(holder)
        self._templates: dict[str, Template] = {}
        self.terminators: set[int] = set()

    @cached_property
    def closing_id(self) -> int | None:
        """The special token that the tokenizer puts after every text, if it does."""
        plain, full = (self._encode("a", special=special)[IDS] for special in (False, True))
        return None if full[-1:] == plain[-1:] else int(full[-1])

    def __call__(self, row: Row) -> Tokens:
        """Return the tokens of ``row``. It gets no labels if it has its own, such as a class."""
        key = source_of(row) or "text"
        own_labels = any(row.get(name) is not None for name in (LABELS, "label"))
        if key == "text":
            tokens = self._text(row[key], own_labels)
        elif key != "completion":
            tokens = self._conversation(row, read_messages(row[key], key), 0)
        elif isinstance(row["prompt"], str) and isinstance(row[key], str):
            tokens = self._pair(row["prompt"], row[key])
        else:
            prompt = _as_messages(row, "prompt", "user")
            tokens = self._conversation(
                row, prompt + _as_messages(row, key, ASSISTANT), len(prompt)
            )
        if own_labels or self._facts.encoder_only:
            tokens.pop(LABELS, None)
        if not tokens[IDS]:
            raise FixkitError("Its text gives no token. Drop the row.")
        return tokens

    def _text(self, text: str, own_labels: bool) -> Tokens:
        ids = self._encode(text, special=True)[IDS]
        tokens = self._one_bos(ids, list(ids))
        if own_labels or self._facts.encoder_only or self._facts.encoder_decoder:
            return {IDS: tokens[IDS]}
        return self._ended(tokens, text)

    def _pair(self, prompt: str, completion: str) -> Tokens:
        if self._facts.encoder_decoder:
            labels = self._tokenizer(text_target=completion, verbose=False)[IDS]
            return {IDS: self._encode(prompt, special=True)[IDS], LABELS: labels}
        text = prompt + completion
        tokens = self._labelled(text, [(len(prompt), len(text) + 1)], special=True)
        eos, name = self._tokenizer.eos_token_id, self._tokenizer.eos_token
        if tokens[IDS][-1:] == [eos] and (completion or not prompt.endswith(name)):
            tokens[LABELS][-1] = eos  # The tokenizer's own EOS has no place in the text.
        return self._ended(tokens, text)

    def _conversation(self, row: Row, messages: list[Message], first: int) -> Tokens:
        if self._facts.encoder_decoder:
            raise FixkitError(
                "An encoder-decoder takes no conversation. Give it a 'prompt' and a 'completion'."
            )
        system = row.get("system")
        if isinstance(system, str) and system and messages[0]["role"] != "system":
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        template = self._template(row)
        turns = Turns(template, messages, read_json(row.get("tools"), "tools") or None)
        trained = [
            number
            for number, message in enumerate(messages)
            if number >= first and message["role"] == ASSISTANT and message.get("weight") != 0
        ]
        spans = [span for number in trained for span in turns.spans(number)]
        answered = trained[-1:] == [len(messages) - 1]
        self._name_what_is_dropped(turns, messages, spans[-1][0] if answered else None)
        if template.terminator is not None:
            self.terminators.add(template.terminator)
        elif trained:
            self._notices.warn(
                "The chat template ends the last answer with no special token.",
                "EOS is added where an answer ends a conversation, so the model learns to stop.",
            )
            if answered:
                spans[-1] = spans[-1][0], len(turns.text)  # The model must write its way to EOS.
                return self._ended(self._labelled(turns.text, spans, special=False), turns.text)
        return self._labelled(turns.text, spans, special=False)

    def _name_what_is_dropped(
        self, turns: Turns, messages: list[Message], last_answer: int | None
    ) -> None:
        dropped = [
            f"a {message['role']!r} message"
            for number, message in enumerate(messages)
            if message["role"] != ASSISTANT and turns.leaves_out(number)
        ]
        if last_answer is not None and turns.drops_reasoning(len(messages) - 1, last_answer):
            dropped.append("the reasoning of the last answer")
        for what in dict.fromkeys(dropped):
            self._notices.warn(
                f"The chat template leaves out {what}, so the model is trained without it.",
                "If it matters, set a tokenizer.chat_template that writes it.",
            )

    def _template(self, row: Row) -> Template:
        options = read_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(options, dict):
            raise FixkitError("'chat_template_kwargs' is no dict. Give it names and values.")
        options = {name: value for name, value in options.items() if value is not None}
        key = repr((options, getattr(self._tokenizer, "chat_template", None)))
        if key not in self._templates:
            if len(self._templates) >= 16:
                self._templates.clear()
            self._templates[key] = Template(self._holder, self._facts.eos_ids, options)
        return self._templates[key]

    def _labelled(self, text: str, spans: Sequence[Span], *, special: bool) -> Tokens:
        """Tokenize ``text`` in one piece, and train on the tokens that reach into a span."""
        encoded = self._encode(text, special=special, offsets=True)
        ids, offsets = encoded[IDS], encoded["offset_mapping"]
        spans = sorted(span for span in spans if span[0] < span[1])
        ends = [end for _, end in spans]
        labels = [IGNORE] * len(ids)
        for at, (left, right) in enumerate(offsets):
            if (near := bisect_right(ends, left)) < len(spans) and right > (
                start := spans[near][0]
            ):
                # The last token of a header may swallow the white space that follows it.
                swallowed = (
                    left < start and text[left:start].strip() and text[start:right].isspace()
                )
                labels[at] = IGNORE if swallowed else ids[at]
        return self._one_bos(ids, labels)

    def _encode(self, text: str, *, special: bool, offsets: bool = False) -> Any:
        options = {"add_special_tokens": special, "return_offsets_mapping": offsets}
        try:
            encoded = self._tokenizer(text, verbose=False, **options)
        except (NotImplementedError, ValueError, TypeError) as error:
            if not offsets or getattr(self._tokenizer, "is_fast", False):
                raise FixkitError(f"The tokenizer refuses its text ({error}). Mend it.") from error
            encoded = {}
        if offsets and "offset_mapping" not in encoded:
            raise FixkitError(
                f"{type(self._tokenizer).__name__} gives no offsets, so the answer cannot be found "
                "among its tokens. Load a fast tokenizer, or give rows 'input_ids' and 'labels'."
            )
        return encoded

    def _one_bos(self, ids: list[int], labels: list[int]) -> Tokens:
        bos, extra = getattr(self._tokenizer, "bos_token_id", None), 0
        while ids[extra : extra + 2] == [bos, bos]:
            extra += 1
        return {IDS: ids[extra:], LABELS: labels[extra:]}

    def _ended(self, tokens: Tokens, text: str) -> Tokens:
        """End the tokens with one EOS, which is trained."""
        eos, name = self._tokenizer.eos_token_id, self._tokenizer.eos_token
        if eos is None:
            if not self._facts.encoder_only:
                seen = "The tokenizer has no EOS, so nothing teaches the model to stop."
                self._notices.warn(seen, "Call fixkit.normalize_tokenizer, or set eos_token.")
        elif tokens[IDS][-2:] == [eos, eos] and not text.endswith(name * 2):
            return {key: values[:-1] for key, values in tokens.items()}  # Text and tokenizer.
        elif tokens[IDS][-1:] != [eos] and not text.rstrip().endswith(name):
            return {key: [*values, eos] for key, values in tokens.items()}
        return tokens


def _as_messages(row: Row, key: str, role: str) -> list[Message]:
    value = row[key]
    return (
        [{"role": role, "content": value}] if isinstance(value, str) else read_messages(value, key)
    )
