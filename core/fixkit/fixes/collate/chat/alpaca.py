"""Reads Alpaca's rows: an instruction, perhaps an input, and an output."""

from collections.abc import Mapping
from typing import Any

from fixkit.common.chat_template import ASSISTANT, Message
from fixkit.errors import FixkitError
from fixkit.fixes.collate.chat.messages import read_json

INSTRUCTION = "instruction"
_INPUTS = ("input", "context")
_OUTPUTS = ("output", "response")


def is_alpaca(sample: Mapping[Any, Any]) -> bool:
    """Whether a sample has an instruction, and a column for its answer."""
    return isinstance(sample.get(INSTRUCTION), str) and any(key in sample for key in _OUTPUTS)


def alpaca_messages(sample: Mapping[Any, Any]) -> list[Message]:
    """Return the row as a conversation, after the exchanges of its ``history``."""
    history = read_json(sample.get("history"), "history") or []
    if not isinstance(history, list) or not all(map(_is_exchange, history)):
        raise FixkitError("'history' is not a list of [question, answer]. Correct it, or drop it.")
    question = "\n\n".join(filter(None, (sample[INSTRUCTION], _input(sample))))
    return [
        {"role": role, "content": text}
        for exchange in (*history, (question, _output(sample)))
        for role, text in zip(("user", ASSISTANT), exchange, strict=True)
    ]


def alpaca_pair(sample: Mapping[Any, Any]) -> tuple[str, str]:
    """Return a prompt under Alpaca's headings and its completion, for a model with no template."""
    if read_json(sample.get("history"), "history"):
        raise FixkitError("Its 'history' needs a chat template. Set one, or drop the column.")
    system, given = sample.get("system"), _input(sample)
    parts = [
        system if isinstance(system, str) else "",
        f"### Instruction:\n{sample[INSTRUCTION]}",
        given and f"### Input:\n{given}",
        "### Response:\n",
    ]
    return "\n\n".join(filter(None, parts)), _output(sample)


def _input(sample: Mapping[Any, Any]) -> str:
    text = _text(sample, _INPUTS) or ""
    return text if text.strip() else ""


def _output(sample: Mapping[Any, Any]) -> str:
    if (text := _text(sample, _OUTPUTS)) is None:
        key = next(key for key in _OUTPUTS if key in sample)
        raise FixkitError(f"Its {key!r} has no value. Give it the answer, or drop the sample.")
    return text


def _text(sample: Mapping[Any, Any], keys: tuple[str, ...]) -> str | None:
    """Return the first of these columns that has a value. In pandas, a blank cell is NaN."""
    for key in keys:
        value = sample.get(key)
        if not isinstance(value, str | int | float | None):
            raise FixkitError(f"Its {key!r} holds a {type(value).__name__}. Give it text.")
        if value is not None and value == value:
            return str(value)
    return None


def _is_exchange(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(t, str) for t in pair)
