"""Reads a config file, as people save and type one, into plain data."""

import json
import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from fixkit.common.text import printable
from fixkit.config.yaml_text import MAX_DEPTH, parse_yaml
from fixkit.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20

# tomllib takes time and memory that grow with the square of the parts of a dotted key.
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
_DEEP_KEY = re.compile(rf"(?<![\w\\-])(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MAX_DEPTH}}}")

# In the order of preference. Any bytes are Latin-1, so a comment in another code page does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def read_data(path: Path) -> Any:
    """Parse ``path`` as TOML or JSON if its suffix says so, and otherwise as YAML."""
    text = read_text(path)
    suffix = path.suffix.lower()
    try:
        if suffix == ".toml":
            return _parse_toml(text)
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=_unique) if text.strip() else None
        return parse_yaml(text)
    except (ValueError, yaml.YAMLError, RecursionError, OverflowError) as error:
        language = {".toml": "TOML", ".json": "JSON"}.get(suffix, "YAML")
        mixed = language == "YAML" and "\n\t" in text and "\n " in text
        hint = " It indents with both tabs and spaces; use one kind." if mixed else ""
        cause = printable(_explain(error))
        raise ConfigError(f"{path} is not valid {language}: {cause}{hint}") from error


def read_text(path: Path) -> str:
    """Return the text of ``path``, with plain newlines."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(
            printable(f"Cannot read the config file {path}: {cause}. Check the path.")
        ) from error
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than 1 MiB, the limit for a config. Check the path.")
    # Its own ranking, by how natural the text looks, takes some short UTF-8 files for cp1252.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    text = str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse_toml(text: str) -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise ValueError(f"it is nested too deeply on line {line}. The limit is {MAX_DEPTH}")
    return tomllib.loads(text)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key '{key}' is given twice. Keep one")
        table[key] = value
    return table


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it is nested too deeply."
    if isinstance(error, OverflowError):
        return "a \\U between double quotes names no character. Use single quotes."
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        return f"{error.problem}, on line {error.problem_mark.line + 1}."
    return f"{error}."
