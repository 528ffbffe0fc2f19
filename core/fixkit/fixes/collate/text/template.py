"""A chat template, and the text that it writes around an answer, found by rendering two."""

from collections.abc import Collection, Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import text_tokenizer
from fixkit.fixes.collate.text.calls import with_arguments
from fixkit.fixes.collate.text.messages import ASSISTANT, Message, text_of

# Digits survive a template that changes case or escapes its content.
_TEXTS = ("70010007", "70020007", "70030007", "70040007")
_EXCHANGES: list[Message] = [
    {"role": role, "content": text}
    for role, text in zip(("user", ASSISTANT) * 2, _TEXTS, strict=True)
]
_VALUE = "70050007"
_ARGUMENTS = f'{{"key": "{_VALUE}"}}'


class Template:
    """The chat template of a tokenizer, or of the processor around it.

    Attributes:
        header: What it writes last before the model takes over.
        space: What it writes before an answer but in no prompt, as after ``[/INST]``.
        closing: What it writes after an answer, up to and including the token that ends the turn.
        last_closing: The same for the answer that ends a conversation.
        stops: The special tokens at which generation is known to stop.
        terminator: The id of the special token at the end of ``last_closing``, if there is one.
    """

    def __init__(self, holder: Any, eos_ids: Collection[int], options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer = text_tokenizer(holder)
        own = getattr(tokenizer, "chat_template", None)
        self._options = dict(options)
        if not own:
            self._options["chat_template"] = getattr(holder, "chat_template", None)
            if not self._options["chat_template"]:
                raise FixkitError(
                    "The tokenizer has no chat template, so it cannot write out a conversation. "
                    "Set tokenizer.chat_template, or give rows a 'prompt' and a 'completion'."
                )
        self._takes_text = self._takes(parts=False)
        self._takes_parts = self._takes(parts=True)

        opening, gap, between, _, tail = _around(self.render(_EXCHANGES), _TEXTS)
        asked, prompted = (
            _around(self.render(_EXCHANGES[:1], prompt=prompt), _TEXTS[:1])[1]
            for prompt in (False, True)
        )
        self.space = ""
        if prompted != asked:
            gap = shared_start(gap, prompted)
            gap = gap.removeprefix(asked) or gap
        elif asked.strip() and gap.rstrip() == asked.rstrip():
            whole, gap = gap, shared_start(gap, asked)
            self.space = whole[len(gap) :]
        self.header = gap

        self._added = added = {t: n for t, n in tokenizer.get_added_vocab().items() if t.strip()}
        shared = shared_start(between, tail)
        # Where several tokens close every answer, the turn lasts until the one that stops it.
        self.stops = [token for token, number in added.items() if number in eos_ids]
        stops = [token for token in self.stops if token in shared]
        end, token = _first_token(tail, stops or added)
        self.terminator = added.get(token)
        self.last_closing = (tail[:end] if token else tail).strip()
        end, token = _first_token(between, stops or added)
        # A template with no closing token goes straight on to open the next turn.
        opens = token in opening and not asked.lstrip().startswith(token)
        closes = between.lstrip().startswith(token) and not opens
        if token and (closes or end <= len(shared) or added[token] in eos_ids):
            self.closing = between[:end].strip()
        else:
            self.closing = (shared[: end - len(token)] if token else shared).strip()

    @cached_property
    def call_closing(self) -> str:
        """The token that ends a tool call, if that is not the one that ends an answer."""
        text = self._call({"key": _VALUE}) or self._call(_ARGUMENTS)
        tail = text.rpartition(_VALUE)[2].rstrip()
        if any(closing and closing in tail for closing in (self.closing, self.last_closing)):
            return ""
        return max((token for token in self._added if tail.endswith(token)), key=len, default="")

    @cached_property
    def _arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text. Most templates would quote that again."""
        as_dict = self._call({"key": _VALUE})
        return (not as_dict or "{'key'" in as_dict) and _ARGUMENTS in self._call(_ARGUMENTS)

    def _call(self, arguments: Any) -> str:
        """Return the text of a conversation that ends in a tool call, if that is written out."""
        function = {"name": "tool", "arguments": arguments}
        calls = [{"id": "123456789", "type": "function", "function": function}]
        messages = [_EXCHANGES[0], {"role": ASSISTANT, "content": "", "tool_calls": calls}]
        try:
            text = self._render([self._with_content(message) for message in messages])
        except Exception:
            return ""
        return text if _VALUE in text else ""

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Return the text of a conversation. ``prompt`` opens the assistant's next turn."""
        try:
            return self._render([self._fitted(message) for message in messages], tools, prompt)
        except Exception as error:  # A template is the user's code, and may raise anything.
            raise FixkitError(
                f"The chat template refuses the conversation ({type(error).__name__}: {error}). "
                "Mend the messages, or set another tokenizer.chat_template."
            ) from error

    def _render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        options = {**self._options, "tokenize": False, "add_generation_prompt": prompt}
        return str(self._tokenizer.apply_chat_template(messages, tools=tools, **options))

    def _fitted(self, message: Message) -> Message:
        if "tool_calls" in message:
            as_text = self._arguments_as_text
            calls = [with_arguments(call, as_text=as_text) for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        return self._with_content(message)

    def _with_content(self, message: Message) -> Message:
        if isinstance(message["content"], str):
            return _in_parts(message) if self._takes_parts and not self._takes_text else message
        return message if self._takes_parts else {**message, "content": text_of(message)}

    def _takes(self, *, parts: bool) -> bool:
        try:
            text = self._render([_in_parts(m) if parts else m for m in _EXCHANGES])
        except Exception:
            return False
        printed_as_list = any(f"text{q}: {q}{own}" in text for q in "'\"" for own in _TEXTS)
        return all(own in text for own in _TEXTS) and not printed_as_list


def shared_start(one: str, other: str) -> str:
    """Return the longest text that both start with."""
    return commonprefix([one, other])  # noqa: RUF071


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _around(text: str, contents: tuple[str, ...]) -> list[str]:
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
    """Return the first of ``tokens`` in ``text``, after the place where it ends."""
    found = [(text.find(token), -len(token), token) for token in tokens if token in text]
    start, _, token = min(found, default=(0, 0, ""))
    return start + len(token), token
