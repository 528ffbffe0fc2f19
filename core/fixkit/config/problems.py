"""Turns pydantic's errors into ones that a person can act on."""

import difflib
import reprlib
from collections.abc import Mapping
from typing import Any

from fixkit.config.pydantic_compat import Problem
from fixkit.config.section import canonical

_MOST_PROBLEMS = 10


def describe_problems(problems: list[Problem], data: Any, keys: list[str]) -> str:
    """Say what is wrong with ``data``. ``keys`` are the valid ones."""
    described = [_describe(problem, data, keys) for problem in problems[:_MOST_PROBLEMS]]
    if more := len(problems) - len(described):
        described.append(f"There are {more:,} more faults.")
    return " ".join(described)


def brief(value: Any) -> str:
    """Return a short form of a value, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python does not print an integer of thousands of digits.
        return "a number that is far too large"


def _describe(problem: Problem, data: Any, keys: list[str]) -> str:
    key = ".".join(problem.path)[:200]
    if problem.kind == "unknown":
        return f"Unknown key '{key}'. The nearest valid one is '{_nearest(key, keys)}'."
    if problem.kind == "ours":
        where = f"In '{key}', " if key else "At the top level, "
        return f"{where}{problem.message}."
    for part in problem.path:
        if isinstance(data, Mapping):
            data = next((value for name, value in data.items() if canonical(name) == part), None)
    shown = data if isinstance(data, str) and data.isdigit() else brief(data)
    return f"'{key}' is {shown[:200]}. {problem.message}."


def _nearest(typed: str, keys: list[str]) -> str:
    def closeness(key: str) -> float:
        # A key that is spelt right but sits in the wrong section is the nearest of all.
        whole = difflib.SequenceMatcher(None, typed.lower(), key).ratio()
        return whole + (typed.rpartition(".")[2] == key.rpartition(".")[2])

    nearest = max(keys, key=closeness)
    return nearest if nearest != typed else nearest.replace(".", ": {", 1) + ": ...}"
