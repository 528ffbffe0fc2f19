"""Turns ShareGPT's ``function_call`` turns and its tools into what chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from fixkit.common.chat_template import ASSISTANT, ChatTemplate, Message
from fixkit.fixes.collate.chat.messages import CALL_ROLE
from fixkit.fixes.collate.reporting import Reporter

_THOUGHT_END = "</think>"


def with_tool_calls(
    messages: list[Message], template: ChatTemplate, reporter: Reporter
) -> list[Message]:
    """Make each such turn the assistant's ``tool_calls``, and give each result its call's id."""
    result: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == CALL_ROLE:
            message = _as_call(message, len(result), template, reporter)
            waiting = [call for call in message.get("tool_calls", ()) if "id" in call]
        elif message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        result.append(message)
    return result


def as_schemas(tools: Any) -> Any:
    """Wrap ShareGPT's bare functions, as the schemas that templates take at inference are."""
    tools = [tools] if isinstance(tools, Mapping) else tools
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": tool} if _has_name(tool) and "type" not in tool else tool
        for tool in tools
    ]


def tool_names(tools: Any) -> list[str]:
    """Return the name of each tool that has one."""
    listed = tools if isinstance(tools, list) else []
    functions = (tool.get("function", tool) for tool in listed if isinstance(tool, Mapping))
    return [function["name"] for function in functions if _has_name(function)]


def _as_call(message: Message, number: int, template: ChatTemplate, reporter: Reporter) -> Message:
    text, plain = message["content"], {**message, "role": ASSISTANT}
    if "tool_calls" in message:
        return plain
    thought, functions = _parsed(text) if isinstance(text, str) else ("", [])
    if not functions:
        seen = "A 'function_call' turn is not JSON with a 'name', so it is trained as plain text."
        reporter.warn(seen, 'Store it as {"name": ..., "arguments": {...}}.')
        return plain
    if not template.writes_tool_calls:
        seen = "The chat template writes no tool calls, so a 'function_call' turn is plain text."
        reporter.warn(seen, "If it matters, set a tokenizer.chat_template that writes them.")
        return plain
    calls = [
        # Mistral's templates need an id of nine letters and digits.
        {"id": f"call{number % 1000:03}{at % 100:02}", "type": "function", "function": function}
        for at, function in enumerate(functions)
    ]
    return {**plain, "content": thought, "tool_calls": calls}


def _parsed(text: str) -> tuple[str, list[dict[str, Any]]]:
    """Return the reasoning before the calls, and each call's name and arguments."""
    thought = ""
    if not text.lstrip().startswith(("{", "[")):
        thought, end, text = text.rpartition(_THOUGHT_END)
        thought += end
    try:
        calls = json.loads(text)
    except (ValueError, RecursionError):
        return "", []
    calls = calls if isinstance(calls, list) else [calls]
    calls = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    if not all(map(_has_name, calls)):
        return "", []
    return thought, [
        {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}
        for call in calls
    ]


def _has_name(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("name"), str)
