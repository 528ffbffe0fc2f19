"""Reads conversations in OpenAI's and ShareGPT's formats into the messages that templates take."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fixkit.common.chat_template import ASSISTANT, Message
from fixkit.errors import FixkitError

CALL_ROLE = "function_call"
"""The role of ShareGPT's turn that holds the assistant's tool calls as JSON text."""

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "model"), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    "system": "system",
    CALL_ROLE: CALL_ROLE,
}


def is_conversation(value: Any) -> bool:
    """Whether ``value`` is a list of messages, or the JSON text of one."""
    if isinstance(value, str):
        return value.lstrip().startswith("[") and value.lstrip("[ \r\n\t").startswith("{")
    value = _plain(value)
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    return "role" in value[0] or ("from" in value[0] and "value" in value[0])


def read_messages(value: Any, key: str) -> list[Message]:
    """Return copies of the messages, each with a ``role`` and a ``content``."""
    stored = not isinstance(value, str)
    value = _plain(value) if stored else read_json(value, key)
    if not isinstance(value, list) or not value:
        raise FixkitError(f"{key!r} holds no list of messages. Give it one, or drop the sample.")
    return [_message(item, f"Message {n} of {key!r}", stored) for n, item in enumerate(value)]


def is_sharegpt(value: Any) -> bool:
    """Whether a conversation's messages have ``from`` and ``value``."""
    first = (json.loads(value) if isinstance(value, str) else value)[0]
    return first.get("from") is not None


def read_json(value: Any, key: str) -> Any:
    """Return a column's value as lists and dicts, also where a table stored it as JSON text."""
    if not isinstance(value, str):
        return without_none(value)
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise FixkitError(f"{key!r} is text, but not JSON ({error}). Store it as a list.") from None


def _message(item: Any, where: str, stored: bool) -> Message:
    if not isinstance(item, Mapping):
        raise FixkitError(f"{where} is a {type(item).__name__}. Give it a 'role' and a 'content'.")
    # An Arrow table gives each message the keys of all the others, filled with None.
    message = {key: _plain(value) for key, value in item.items() if value is not None}
    role = message.pop("role", None) or message.pop("from", None)
    if not isinstance(role, str):
        raise FixkitError(f"{where} has no 'role'. Give it one, such as 'user' or 'assistant'.")
    calls = message.pop("tool_calls", None)
    if not calls and isinstance(message.get("function_call"), Mapping):  # OpenAI's older form.
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if stored or isinstance(calls, str):
        calls = read_json(calls, "tool_calls")
    if calls:
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    elif "content" not in item and "value" not in item:
        raise FixkitError(f"{where} has no 'content'. Put its text under that key.")
    content = message.pop("content" if "content" in message else "value", "")
    is_data = isinstance(content, Mapping) or (
        isinstance(content, list) and "value" in item and not all(map(_is_part, content))
    )
    if is_data and _ROLES.get(role.lower()) in (CALL_ROLE, "tool"):
        content = without_none(content) if stored and role.lower() == CALL_ROLE else content
        content = json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        content = [_part(part, where) for part in content] or ""
    elif not isinstance(content, str):
        if _ROLES.get(role.lower()) != "tool":
            raise FixkitError(f"{where} holds a {type(content).__name__}. Give it text.")
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "role": _ROLES.get(role.lower(), role), "content": content}


def _is_part(part: Any) -> bool:
    return isinstance(part.get("text") if isinstance(part, Mapping) else part, str)


def _part(part: Any, where: str) -> dict[str, str]:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise FixkitError(
            f"{where} has a part that is not text. For images or sound, run the model's processor "
            "first, and give the Collator its output."
        )
    return {"type": "text", "text": text}


def _plain(value: Any) -> Any:
    return (
        list(value)
        if isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim)
        else value
    )


def without_none(value: Any) -> Any:
    """Drop the keys that hold None: an Arrow table gives each record the keys of all others."""
    if isinstance(value, Mapping):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [without_none(item) for item in value]
    return value
