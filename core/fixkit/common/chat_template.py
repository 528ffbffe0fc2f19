"""Renders a chat template, and finds its assistant header and end-of-turn token.

A template is arbitrary Jinja, so it is not parsed. It is given an example conversation, and what
it writes around the example's messages is read from the result.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any

from fixkit.errors import FixkitError

Message = dict[str, Any]

ASSISTANT = "assistant"

# Digits survive a template that changes case or escapes its content.
_TEXTS = ("70010007", "70020007", "70030007", "70040007")
_EXAMPLE: list[Message] = [
    {"role": role, "content": text}
    for role, text in zip(("user", ASSISTANT) * 2, _TEXTS, strict=True)
]
_VALUE = "70050007"
_ARGUMENTS = f'{{"key": "{_VALUE}"}}'


class ChatTemplate:
    """A tokenizer's chat template. It gives the template each message in the form that it takes.

    Args:
        tokenizer: A transformers tokenizer.
        options: Keyword arguments for ``apply_chat_template``, which may include the template.

    Attributes:
        added_tokens: The id of each of the tokenizer's added tokens that is not white space.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, dict(options)
        self.added_tokens: dict[str, int] = {
            token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()
        }
        for example in (_EXAMPLE, _EXAMPLE[:2]):  # Some templates take only one exchange.
            self._takes_text = self._renders(example, parts=False)
            self._takes_parts = self._renders(example, parts=True)
            if self._takes_text or self._takes_parts:
                break

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Return the text of a conversation. ``prompt`` adds the generation prompt."""
        try:
            return self._render([self._converted(message) for message in messages], tools, prompt)
        except Exception as error:  # A template is the user's code, and may raise anything.
            raise FixkitError(
                f"The chat template refuses the conversation ({type(error).__name__}: {error}). "
                "Fix the messages, or set another tokenizer.chat_template."
            ) from error

    def end_of_turn_id(self, eos_ids: Collection[int]) -> int | None:
        """Return the added token that ends the last answer, at which generation must stop."""
        try:
            *_, between, _, tail = _split(self.render(_EXAMPLE), _TEXTS)
        except FixkitError:  # It takes only one exchange.
            between = tail = _split(self.render(_EXAMPLE[:2]), _TEXTS[1:2])[-1]
        _, token = _first_token(tail, self.turn_enders(between, tail, eos_ids))
        return self.added_tokens.get(token)

    def turn_enders(self, between: str, tail: str, eos_ids: Collection[int]) -> Collection[str]:
        """Return the tokens that may end a turn, given the text after an earlier and a last answer.

        Where several tokens follow every answer, the turn lasts until the one that is an EOS.
        """
        shared, added = common_prefix(between, tail), self.added_tokens
        return [token for token in added if added[token] in eos_ids and token in shared] or added

    def example_tool_call(self) -> str:
        """Return the text of a conversation that ends in a tool call, if the template writes it."""
        return self._render_call({"key": _VALUE}) or self._render_call(_ARGUMENTS)

    @cached_property
    def writes_tool_calls(self) -> bool:
        """Whether the template writes a message's ``tool_calls``."""
        return bool(self.example_tool_call())

    @cached_property
    def _takes_arguments_as_json(self) -> bool:
        """Whether a call's arguments must be JSON text. Most templates would quote that again."""
        as_dict = self._render_call({"key": _VALUE})
        return (not as_dict or "{'key'" in as_dict) and _ARGUMENTS in self._render_call(_ARGUMENTS)

    def _render_call(self, arguments: Any) -> str:
        function = {"name": "tool", "arguments": arguments}
        calls = [{"id": "123456789", "type": "function", "function": function}]
        messages = [_EXAMPLE[0], {"role": ASSISTANT, "content": "", "tool_calls": calls}]
        try:
            text = self._render([self._with_content(message) for message in messages])
        except Exception:
            return ""
        return text if _VALUE in text else ""

    def _render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        options = {**self._options, "tokenize": False, "add_generation_prompt": prompt}
        return str(self._tokenizer.apply_chat_template(messages, tools=tools, **options))

    def _converted(self, message: Message) -> Message:
        if "tool_calls" in message:
            as_json = self._takes_arguments_as_json
            calls = [_with_arguments(call, as_json=as_json) for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        return self._with_content(message)

    def _with_content(self, message: Message) -> Message:
        if isinstance(message["content"], str):
            return _in_parts(message) if self._takes_parts and not self._takes_text else message
        return message if self._takes_parts else {**message, "content": text_of(message)}

    def _renders(self, example: list[Message], *, parts: bool) -> bool:
        """Whether the template writes content that is a string or, if ``parts``, a list of them."""
        try:
            text = self._render([_in_parts(m) if parts else m for m in example])
        except Exception:
            return False
        printed_as_list = any(f"text{q}: {q}{own}" in text for q in "'\"" for own in _TEXTS)
        return all(message["content"] in text for message in example) and not printed_as_list


class TurnFormat:
    """The text that a chat template writes around the assistant's turns.

    Attributes:
        template: The template.
        header: What it writes last before the model starts to generate.
        space: What it writes before an answer but in no prompt, as after ``[/INST]``.
        closing: What it writes after an answer, up to and including the end-of-turn token.
        last_closing: The same for the answer that ends a conversation.
        eos_tokens: The added tokens at which generation is known to stop.
        end_of_turn_id: The id of the added token at the end of ``last_closing``, if there is one.
    """

    def __init__(self, template: ChatTemplate, eos_ids: Collection[int]) -> None:
        self.template, added = template, template.added_tokens
        opening, gap, between, _, tail = _split(template.render(_EXAMPLE), _TEXTS)
        after_question, with_prompt = (
            _split(template.render(_EXAMPLE[:1], prompt=prompt), _TEXTS[:1])[1]
            for prompt in (False, True)
        )
        self.header, self.space = _header_and_space(gap, after_question, with_prompt)
        self.eos_tokens = [token for token, number in added.items() if number in eos_ids]
        self.end_of_turn_id = template.end_of_turn_id(eos_ids)

        enders, shared = template.turn_enders(between, tail, eos_ids), common_prefix(between, tail)
        end, token = _first_token(tail, enders)
        self.last_closing = (tail[:end] if token else tail).strip()
        end, token = _first_token(between, enders)
        # A template with no closing token goes straight on to open the next turn.
        opens = token in opening and not after_question.lstrip().startswith(token)
        closes = between.lstrip().startswith(token) and not opens
        if token and (closes or end <= len(shared) or added[token] in eos_ids):
            self.closing = between[:end].strip()
        else:
            self.closing = (shared[: end - len(token)] if token else shared).strip()

    @cached_property
    def call_closing(self) -> str:
        """The token that ends a tool call, if that is not the one that ends an answer."""
        tail = self.template.example_tool_call().rpartition(_VALUE)[2].rstrip()
        if any(closing and closing in tail for closing in (self.closing, self.last_closing)):
            return ""
        return max(filter(tail.endswith, self.template.added_tokens), key=len, default="")


def text_of(message: Message) -> str:
    """Return the text of a message, whether it is one string or a list of parts."""
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def common_prefix(one: str, other: str) -> str:
    """Return the longest text that both start with."""
    return commonprefix([one, other])  # noqa: RUF071


def _header_and_space(gap: str, after_question: str, with_prompt: str) -> tuple[str, str]:
    """Split the ``gap`` between a question and its answer where the model starts to generate."""
    if with_prompt != after_question:
        gap = common_prefix(gap, with_prompt)
        return gap.removeprefix(after_question) or gap, ""
    if after_question.strip() and gap.rstrip() == after_question.rstrip():
        header = common_prefix(gap, after_question)
        return header, gap[len(header) :]
    return gap, ""


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _with_arguments(call: Any, *, as_json: bool) -> Any:
    """Return a tool call whose arguments are JSON text, or else a dict."""
    if not isinstance(call, Mapping):
        return call
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_arguments(call["function"], as_json=as_json)}
    arguments = call.get("arguments")
    if as_json and isinstance(arguments, Mapping):
        return {**call, "arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    if not as_json and isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # A tool may take free text.
            if isinstance(parsed := json.loads(arguments), dict):
                return {**call, "arguments": parsed}
    return call


def _split(text: str, contents: tuple[str, ...]) -> list[str]:
    """Return what lies before, between and after the contents."""
    pieces = []
    for content in contents:
        before, found, text = text.partition(content)
        if not found:
            raise FixkitError(
                "The chat template does not write out every turn of a plain conversation. "
                "Set another tokenizer.chat_template."
            )
        pieces.append(before)
    return [*pieces, text]


def _first_token(text: str, tokens: Collection[str]) -> tuple[int, str]:
    """Return the offset at which the first of ``tokens`` in ``text`` ends, and that token."""
    found = [(text.find(token), -len(token), token) for token in tokens if token in text]
    start, _, token = min(found, default=(0, 0, ""))
    return start + len(token), token
