"""Turns plain data into a ``Config``, or into an error that a person can act on."""

import difflib
import reprlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fixkit.config.schema import Config
from fixkit.errors import ConfigError


def validate(data: Any, origin: str, folder: Path | None = None) -> Config:
    """Check ``data``. ``origin`` names its source in errors; relative paths start at ``folder``."""
    if data is None:
        data = {}
    if not isinstance(data, Mapping):
        raise ConfigError(
            f"{origin} must hold sections such as 'loss: {{chunk_tokens: 512}}', but it holds "
            f"{reprlib.repr(data)}. If it is TOML, give the file the suffix .toml."
        )
    try:
        return Config.model_validate(data, context={"folder": folder or Path()})
    except ValidationError as error:
        problems = " ".join(_describe(problem) for problem in error.errors())
        raise ConfigError(f"{origin}: {problems}") from None


def _describe(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. The nearest valid one is '{_nearest(key)}'."
    if problem["type"] == "value_error":
        where = f"In '{key}', " if key else "At the top level, "
        return f"{where}{problem['ctx']['error']}."
    return f"'{key}' is {reprlib.repr(problem['input'])}. {problem['msg']}."


def _nearest(typed: str) -> str:
    def closeness(key: str) -> float:
        # A key that is spelt right but sits in the wrong section is the nearest of all.
        whole = difflib.SequenceMatcher(None, typed.lower(), key).ratio()
        return whole + (typed.rpartition(".")[2] == key.rpartition(".")[2])

    nearest = max(valid_keys(), key=closeness)
    return nearest if nearest != typed else nearest.replace(".", ": {", 1) + ": ...}"


def valid_keys(model: type[BaseModel] = Config) -> Iterator[str]:
    """Yield every section and every dotted key."""
    for name, field in model.model_fields.items():
        yield name
        if isinstance(field.default, BaseModel):
            yield from (f"{name}.{key}" for key in valid_keys(type(field.default)))
