"""Finds the assistant's turns in a rendered conversation, as spans of characters.

The conversation is rendered a second time, with a marker at both ends of each message's text. If
removing the markers gives the real text, they show where each message is, whatever it says and
however the template trimmed or rewrote it. Only the template's own text lies between two messages,
so the header and the closing are searched for there. A turn that cannot be found this way is found
by rendering the conversation up to it.
"""

import re
from typing import Any

from fixkit.common.chat_template import ASSISTANT, Message, TurnFormat, common_prefix, text_of
from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat.tool_calls import tool_names

Span = tuple[int, int]

_OPEN, _CLOSE, _END = "\U0010fff0", "\U0010fff1", "\U0010fff2"  # Unicode's private-use area.
_MARK = re.compile(f"([{_OPEN}{_CLOSE}])([0-9]+){_END}")


class AssistantSpans:
    """One rendered conversation, and the offsets of its messages.

    Attributes:
        text: The rendered conversation.
    """

    def __init__(self, turn_format: TurnFormat, messages: list[Message], tools: Any) -> None:
        self._format, template = turn_format, turn_format.template
        self._template, self._messages, self._tools = template, messages, tools
        self.text = template.render(messages, tools)
        self._opens: dict[int, int] = {}
        self._closes: dict[int, int] = {}
        self._marked = self._mark(_OPEN) or self._mark("")

    def spans(self, number: int) -> list[Span]:
        """Return what the model writes in a turn: all after the header, with the closing token."""
        message = self._messages[number]
        if self.leaves_out(number) and "tool_calls" not in message:
            raise self._lost(number)
        start = self._start(number)
        end = self._end(number, start)
        if not self.text.endswith((stops := tuple(self._format.eos_tokens)), start, end):
            # With no closing token, the model stops by opening the turn that comes next.
            end += max((len(stop) for stop in stops if self.text.startswith(stop, end)), default=0)
        for call in message.get("tool_calls", ()):
            name = (call.get("function") or call).get("name") if isinstance(call, dict) else None
            if name and self.text.find(str(name), start, end) < 0:
                raise FixkitError(
                    f"The chat template leaves out the tool call of message {number}. Set a "
                    "tokenizer.chat_template that writes tool calls, or put the call in 'content'."
                )
        return self._without_results(number, start, end)

    def drops_reasoning(self, number: int, start: int) -> bool:
        """Whether an answer that starts at ``start`` has reasoning that is not written out."""
        message = self._messages[number]
        before, found, _ = text_of(message).partition("</think>")
        inline = before.rpartition("<think>")[2] if found else ""
        reasoning = message.get("reasoning_content") or message.get("thinking") or inline
        return isinstance(reasoning, str) and self.text.find(reasoning.strip(), start) < 0

    def drops_tools(self) -> bool:
        """Whether the text is the same without the tools, and no system message lists them."""
        if not self._tools:
            return False
        system = "".join(text_of(m) for m in self._messages if m["role"] == "system")
        if system and (names := tool_names(self._tools)) and all(name in system for name in names):
            return False
        try:
            return self._template.render(self._messages) == self.text
        except FixkitError:  # It needs them.
            return False

    def leaves_out(self, number: int) -> bool:
        """Whether the template is seen to drop the text of a message."""
        shown = number in self._opens or number in self._closes
        return self._marked and not shown and bool(text_of(self._messages[number]).strip())

    def _mark(self, opener: str) -> bool:
        """Record each message's offsets. False if the markers change what the template does."""
        marked = [_marked(message, n, opener) for n, message in enumerate(self._messages)]
        try:
            text = self._template.render(marked, self._tools)
        except FixkitError:
            return False
        if _MARK.sub("", text) != self.text:
            return False
        removed = 0
        for found in _MARK.finditer(text):
            places = self._opens if found[1] == _OPEN else self._closes
            places.setdefault(int(found[2]), found.start() - removed)
            removed += len(found[0])
        return True

    def _start(self, number: int) -> int:
        header, after = self._format.header, self._closes.get(number - 1)
        limit = self._opens.get(number, self._closes.get(number, self._next(number)))
        if after is not None and limit is not None:
            for words in (header, header.rstrip()):  # An empty answer may lose the space before it.
                if words and (at := self.text.find(words, after, limit)) >= 0:
                    return at + len(words)
        if number in self._opens:
            at, space = self._opens[number], self._format.space
            return at - len(space) if self.text.endswith(space, 0, at) else at
        before = self._messages[:number]
        if before:
            prompt = self._template.render(before, self._tools, prompt=True)
            start = len(common_prefix(prompt, self.text))
            asked = len(self._template.render(before, self._tools))
            # A prompt may go on past the header, to open the reasoning, or stop short of it.
            at = self.text.find(header, max(0, min(asked, start) - len(header)), limit)
            if header and 0 <= at <= start <= at + len(header) and at + len(header) >= asked:
                return at + len(header)
            if start >= len(prompt.rstrip()) or start > asked:
                return start
        raise self._lost(number)

    def _end(self, number: int, start: int) -> int:
        last = number == len(self._messages) - 1
        closing = self._format.last_closing if last else self._format.closing
        written = max(start, self._closes.get(number, start))
        limit = self._next(number)
        if "tool_calls" in self._messages[number]:
            closing = self._own_closing(written, limit) or closing
        if limit is not None and self._marked:
            if closing and (at := self.text.find(closing, written, limit)) >= 0:
                return at + len(closing)
            if not closing and "tool_calls" not in self._messages[number]:
                return written
        if number in self._closes and self.text.startswith(closing, written) and closing:
            return written + len(closing)
        so_far = self._template.render(self._messages[: number + 1], self._tools).rstrip()
        end = len(common_prefix(so_far, self.text))
        if closing and (at := self.text.rfind(closing, written, end)) >= 0:
            return at + len(closing)
        if end == len(so_far) and end >= written:
            return end
        raise self._lost(number)

    def _without_results(self, number: int, start: int, end: int) -> list[Span]:
        """Leave out the results of tools, which some templates write before the turn's text."""
        result = self._next(number)
        if result is None or not start <= result < end:
            return [(start, end)]
        closing = self._format.call_closing
        called = self.text.rfind(closing, start, result) if closing else -1
        if called < 0 or self._opens.get(number, -1) < result:
            raise self._lost(number)
        return [(start, called + len(closing)), (self._opens[number], end)]

    def _own_closing(self, written: int, limit: int | None) -> str:
        closing = self._format.call_closing
        return closing if closing and self.text.find(closing, written, limit) >= 0 else ""

    def _next(self, number: int) -> int | None:
        """Return an offset inside the next message, or the end of the text if there is none."""
        if number == len(self._messages) - 1:
            return len(self.text)
        return self._opens.get(number + 1, self._closes.get(number + 1))

    def _lost(self, number: int) -> FixkitError:
        return FixkitError(
            f"Message {number} cannot be found in what the chat template writes. Check its role, "
            "or tokenize the sample yourself and give it 'input_ids' and 'labels'."
        )


def _marked(message: Message, number: int, opener: str) -> Message:
    """Put markers around a message's text, inside the white space that a template may trim."""
    content = message["content"]
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    if not (filled := [at for at, text in enumerate(texts) if text.strip()]):
        if message["role"] == ASSISTANT:
            return message
        filled = [0]
    first, last = filled[0], filled[-1]
    at = len(texts[last].rstrip())
    texts[last] = f"{texts[last][:at]}{_CLOSE}{number}{_END}{texts[last][at:]}"
    if opener:
        at = len(texts[first]) - len(texts[first].lstrip())
        texts[first] = f"{texts[first][:at]}{opener}{number}{_END}{texts[first][at:]}"
    parts = [{"type": "text", "text": text} for text in texts]
    return {**message, "content": texts[0] if isinstance(content, str) else parts}
