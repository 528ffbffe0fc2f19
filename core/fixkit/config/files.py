"""Reads a config file, as people save and type one, into plain data."""

import json
import math
import re
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from fixkit.common.text import printable
from fixkit.errors import ConfigError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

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
        return _parse_yaml(text)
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


class _YamlLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last without a word.

    Numbers and dates stay text, for the setting to read: to YAML 1.1, 0512 is 330, 5e-5 is no
    number, and the folder 1.10 is 1.1.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"the key '{key.value}' is given twice. Keep one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _as_typed(loader: _YamlLoader, node: Any) -> Any:
    return loader.construct_scalar(node)


def _as_bool(loader: _YamlLoader, node: Any) -> Any:
    text = _as_typed(loader, node)
    return loader.bool_values.get(text.lower(), text)


_YamlLoader.add_constructor("tag:yaml.org,2002:bool", _as_bool)
for _kind in ("int", "float", "timestamp"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def _parse_yaml(text: str) -> Any:
    """Return the data in ``text``. Raises ``ValueError`` or ``yaml.YAMLError``."""
    # YAML refuses tabs as indentation, and reads a pasted no-break space as part of the key.
    lines = []
    for line in text.split("\n"):
        body = line.lstrip(" \t\xa0")
        indent = line[: len(line) - len(body)].replace("\xa0", " ").expandtabs(8)
        lines.append(indent + body.rstrip(" \t\xa0"))
    text = "\n".join(lines).replace(":\xa0", ": ")
    _check_yaml_limits(text)
    return yaml.load(text, Loader=_YamlLoader)


def _check_yaml_limits(text: str) -> None:
    """Count the values as they would be with every alias written out, before any is built."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, Loader=_YamlLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"*{event.anchor} on line {line} is inside itself. Remove it")
            total += sizes.get(str(event.anchor), 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[str(anchor)] = total - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it is nested too deeply on line {line}. The limit is {MAX_DEPTH}")
        if total > MAX_VALUES:
            at = f"*{event.anchor} on line" if isinstance(event, yaml.AliasEvent) else "line"
            raise ValueError(
                f"at {at} {line} it passes {MAX_VALUES:,} values, the limit with aliases written "
                "out. Check that it is a config"
            )
