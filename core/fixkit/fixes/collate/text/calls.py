"""Reads tool calls as people store them, and gives their arguments the form a template takes."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from fixkit.fixes.collate.arrays import is_ndarray


def without_none(value: Any) -> Any:
    """Drop the keys that hold None. A table gives each record the keys of all the others."""
    if isinstance(value, Mapping):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple) or (is_ndarray(value) and value.ndim):
        return [without_none(item) for item in value]
    return value


def with_arguments(call: Any, *, as_text: bool) -> Any:
    """Return a call whose arguments are JSON text, or else a dict."""
    if not isinstance(call, Mapping):
        return call
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": with_arguments(call["function"], as_text=as_text)}
    arguments = call.get("arguments")
    if as_text and isinstance(arguments, Mapping):
        return {**call, "arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    if not as_text and isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # A tool may take free text.
            if isinstance(parsed := json.loads(arguments), dict):
                return {**call, "arguments": parsed}
    return call
