"""Turns pydantic's errors into ones that a person can act on."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from fixkit.errors import ConfigError


def config_error(error: ValidationError, model: type[BaseModel], origin: str) -> ConfigError:
    """Return the error for data from ``origin`` that did not fit ``model``."""
    keys = list(valid_keys(model))
    return ConfigError(f"{origin}: " + " ".join(_describe(p, keys) for p in error.errors()))


def _describe(problem: Mapping[str, Any], keys: list[str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. The nearest valid one is '{_nearest(key, keys)}'."
    if problem["type"] == "value_error":
        where = f"In '{key}', " if key else "At the top level, "
        return f"{where}{problem['ctx']['error']}."
    return f"'{key}' is {reprlib.repr(problem['input'])}. {problem['msg']}."


def _nearest(typed: str, keys: list[str]) -> str:
    def closeness(key: str) -> float:
        # A key that is spelt right but sits in the wrong section is the nearest of all.
        whole = difflib.SequenceMatcher(None, typed.lower(), key).ratio()
        return whole + (typed.rpartition(".")[2] == key.rpartition(".")[2])

    nearest = max(keys, key=closeness)
    return nearest if nearest != typed else nearest.replace(".", ": {", 1) + ": ...}"


def valid_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield every section and every dotted key."""
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{key}" for key in valid_keys(type(field.default)))
