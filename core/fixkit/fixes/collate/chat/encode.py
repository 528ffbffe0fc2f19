"""Turns one sample of text into ``input_ids`` and ``labels``."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import nn

from fixkit.common.chat_template import ASSISTANT, ChatTemplate, Message, TurnFormat
from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat import alpaca
from fixkit.fixes.collate.chat.assistant_spans import AssistantSpans, Span
from fixkit.fixes.collate.chat.messages import (
    is_conversation,
    is_sharegpt,
    read_json,
    read_messages,
)
from fixkit.fixes.collate.chat.tool_calls import as_schemas, with_tool_calls
from fixkit.fixes.collate.fields import CONVERSATIONS, IDS, IGNORE, LABELS
from fixkit.fixes.collate.model_info import ModelInfo, innermost, text_tokenizer
from fixkit.fixes.collate.pickle_compat import RenamedAttributes
from fixkit.fixes.collate.reporting import Reporter, trainer_context

TextSample = Mapping[Any, Any]

Tokens = dict[str, list[int]]


def source_of(sample: TextSample) -> str | None:
    """Return the key that tells what kind of text a sample holds."""
    for key in CONVERSATIONS:
        if is_conversation(sample.get(key)):
            return key
    pair = sample.get("prompt"), sample.get("completion")
    if all(isinstance(half, str) or is_conversation(half) for half in pair):
        return "completion"
    if isinstance(sample.get("text"), str):  # Beside Alpaca's columns, it is the user's rendering.
        return "text"
    return alpaca.INSTRUCTION if alpaca.is_alpaca(sample) else None


class Encoder(RenamedAttributes):
    """Tokenizes samples for one tokenizer and model.

    Attributes:
        end_of_turn_ids: The end-of-turn tokens of the chat templates that were used so far.
    """

    def __init__(self, processor: Any, info: ModelInfo, reporter: Reporter) -> None:
        self._processor, self._info, self._reporter = processor, info, reporter
        self._tokenizer = text_tokenizer(processor)
        self._templates: dict[str, TurnFormat] = {}
        self.end_of_turn_ids: set[int] = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_templates": {}})  # A cache, whose format has changed.

    @cached_property
    def closing_id(self) -> int | None:
        """The special token that the tokenizer puts after every text, if it does."""
        plain, full = (self._encode("a", special=special)[IDS] for special in (False, True))
        return None if full[-1:] == plain[-1:] else int(full[-1])

    def __call__(self, sample: TextSample) -> Tokens:
        """Return the tokens of ``sample``. It gets no labels if it has its own, such as a class."""
        key = source_of(sample) or "text"
        own_labels = any(sample.get(name) is not None for name in (LABELS, "label"))
        if key == "text":
            tokens = self._text(sample[key], own_labels)
        elif key == alpaca.INSTRUCTION:
            tokens = self._alpaca(sample)
        elif key != "completion":
            messages = read_messages(sample[key], key)
            if is_sharegpt(sample[key]):
                sample = {**sample, "tools": as_schemas(read_json(sample.get("tools"), "tools"))}
            tokens = self._conversation(sample, messages, 0)
        elif isinstance(sample["prompt"], str) and isinstance(sample[key], str):
            tokens = self._pair(sample["prompt"], sample[key])
        else:
            prompt = as_messages(sample, "prompt", "user")
            tokens = self._conversation(
                sample, prompt + as_messages(sample, key, ASSISTANT), len(prompt)
            )
        if own_labels or self._info.encoder_only:
            tokens.pop(LABELS, None)
        if not tokens[IDS]:
            raise FixkitError("Its text gives no token. Drop the sample.")
        return tokens

    def _text(self, text: str, own_labels: bool) -> Tokens:
        ids = self._encode(text, special=True)[IDS]
        tokens = self._one_bos(ids, list(ids))
        if own_labels or self._info.encoder_only or self._info.encoder_decoder:
            return {IDS: tokens[IDS]}
        return self._ended(tokens, text)

    def _alpaca(self, sample: TextSample) -> Tokens:
        holders = (self._tokenizer, self._processor)
        has_template = any(getattr(holder, "chat_template", None) for holder in holders)
        if has_template and not self._info.encoder_decoder:
            return self._conversation(sample, alpaca.alpaca_messages(sample), 0)
        return self._pair(*alpaca.alpaca_pair(sample))

    def _pair(self, prompt: str, completion: str) -> Tokens:
        if self._info.encoder_decoder:
            labels = self._tokenizer(text_target=completion, verbose=False)[IDS]
            return {IDS: self._encode(prompt, special=True)[IDS], LABELS: labels}
        text = prompt + completion
        tokens = self._labelled(text, [(len(prompt), len(text) + 1)], special=True)
        eos, name = self._tokenizer.eos_token_id, self._tokenizer.eos_token
        if tokens[IDS][-1:] == [eos] and (completion or not prompt.endswith(name)):
            tokens[LABELS][-1] = eos  # An EOS that the tokenizer adds has no character offsets.
        return self._ended(tokens, text)

    def _conversation(self, sample: TextSample, messages: list[Message], first: int) -> Tokens:
        if self._info.encoder_decoder:
            raise FixkitError(
                "An encoder-decoder takes no conversation. Give it a 'prompt' and a 'completion'."
            )
        system = sample.get("system")
        if isinstance(system, str) and system and messages[0]["role"] != "system":
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        turn_format = self._turn_format(sample)
        messages = with_tool_calls(messages, turn_format.template, self._reporter)
        tools = read_json(sample.get("tools"), "tools") or None
        turns = AssistantSpans(turn_format, messages, tools)
        trained = [
            number
            for number, message in enumerate(messages)
            if number >= first and message["role"] == ASSISTANT and message.get("weight") != 0
        ]
        spans = [span for number in trained for span in turns.spans(number)]
        answered = trained[-1:] == [len(messages) - 1]
        self._warn_of_dropped_text(turns, messages, spans[-1][0] if answered else None)
        if turn_format.end_of_turn_id is not None:
            self.end_of_turn_ids.add(turn_format.end_of_turn_id)
        elif trained:
            self._reporter.warn(
                "The chat template ends the last answer with no special token.",
                "EOS is added where an answer ends a conversation, so the model learns to stop.",
            )
            if answered:
                spans[-1] = spans[-1][0], len(turns.text)  # Also train the text before the EOS.
                return self._ended(self._labelled(turns.text, spans, special=False), turns.text)
        return self._labelled(turns.text, spans, special=False)

    def _warn_of_dropped_text(
        self, turns: AssistantSpans, messages: list[Message], last_answer: int | None
    ) -> None:
        dropped = [
            f"a {message['role']!r} message"
            for number, message in enumerate(messages)
            if message["role"] != ASSISTANT and turns.leaves_out(number)
        ]
        if turns.drops_tools():
            dropped.append("the list of 'tools'")
        if last_answer is not None and turns.drops_reasoning(len(messages) - 1, last_answer):
            dropped.append("the reasoning of the last answer")
        for what in dict.fromkeys(dropped):
            self._reporter.warn(
                f"The chat template leaves out {what}, so the model is trained without it.",
                "If it matters, set a tokenizer.chat_template that writes it.",
            )

    def _turn_format(self, sample: TextSample) -> TurnFormat:
        options = read_json(sample.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(options, dict):
            raise FixkitError("'chat_template_kwargs' is not a dict. Give it names and values.")
        options = {name: value for name, value in options.items() if value is not None}
        key = repr((options, getattr(self._tokenizer, "chat_template", None)))
        if key not in self._templates:
            if len(self._templates) >= 16:
                self._templates.clear()
            self._templates[key] = TurnFormat(self._template(options), self._info.eos_ids)
        return self._templates[key]

    def _template(self, options: dict[str, Any]) -> ChatTemplate:
        """Return the tokenizer's chat template, or else that of the processor around it."""
        if getattr(self._tokenizer, "chat_template", None):
            return ChatTemplate(self._tokenizer, options)
        if source := getattr(self._processor, "chat_template", None):
            return ChatTemplate(self._tokenizer, {**options, "chat_template": source})
        raise FixkitError(
            "The tokenizer has no chat template, so it cannot render a conversation. "
            "Set tokenizer.chat_template, or give samples a 'prompt' and a 'completion'."
        )

    def _labelled(self, text: str, spans: Sequence[Span], *, special: bool) -> Tokens:
        """Tokenize ``text`` in one piece, and label the tokens that overlap a span."""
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
                raise FixkitError(f"The tokenizer refuses its text ({error}). Fix it.") from error
            encoded = {}
        if offsets and "offset_mapping" not in encoded:
            raise FixkitError(
                f"{type(self._tokenizer).__name__} gives no offsets, so the answer cannot be found "
                "among its tokens. Load a fast tokenizer, or pass 'input_ids' and 'labels'."
            )
        return encoded

    def _one_bos(self, ids: list[int], labels: list[int]) -> Tokens:
        bos, extra = getattr(self._tokenizer, "bos_token_id", None), 0
        while ids[extra : extra + 2] == [bos, bos]:
            extra += 1
        return {IDS: ids[extra:], LABELS: labels[extra:]}

    def _ended(self, tokens: Tokens, text: str) -> Tokens:
        """End the tokens with exactly one EOS, which is a label token."""
        eos, name = self._tokenizer.eos_token_id, self._tokenizer.eos_token
        if eos is None:
            if not self._info.encoder_only:
                seen = "The tokenizer has no EOS, so nothing teaches the model to stop."
                self._reporter.warn(seen, "Call fixkit.normalize_tokenizer, or set eos_token.")
        elif tokens[IDS][-2:] == [eos, eos] and not text.endswith(name * 2):
            return {key: values[:-1] for key, values in tokens.items()}  # Both had an EOS.
        elif tokens[IDS][-1:] != [eos] and not text.rstrip().endswith(name):
            return {key: [*values, eos] for key, values in tokens.items()}
        return tokens


def as_messages(sample: TextSample, key: str, role: str) -> list[Message]:
    """Return a prompt or a completion as messages. A string becomes one with this ``role``."""
    value = sample[key]
    return (
        [{"role": role, "content": value}] if isinstance(value, str) else read_messages(value, key)
    )


class StopTokens:
    """Adds end-of-turn tokens to a model's generation config, which it refers to weakly."""

    def __init__(self, model: nn.Module | None, info: ModelInfo) -> None:
        config = None if model is None else getattr(innermost(model), "generation_config", None)
        self._config = None if config is None else weakref.ref(config)
        self._process = os.getpid()
        self._known = set(info.eos_ids if config is None else _ids(config))

    def add(self, end_of_turn_ids: set[int], reporter: Reporter) -> None:
        """Add the ids, or warn that they are missing."""
        if not (new := sorted(end_of_turn_ids - self._known)):
            return
        self._known.update(new)
        config = None if self._config is None else self._config()
        if config is not None and os.getpid() == self._process:
            config.eos_token_id = list(dict.fromkeys([*_ids(config), *new]))
        elif (trainer := trainer_context.get()) is None or set(new) - trainer.info.eos_ids:
            reporter.warn(
                f"The chat template ends a turn with id {new[0]}, at which generate may not stop.",
                "Call fixkit.normalize_tokenizer(tokenizer, model).",
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_config": None}


def _ids(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [] if ids is None else list(ids) if isinstance(ids, list | tuple) else [ids]
