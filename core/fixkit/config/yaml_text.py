"""Parses YAML as people type it, within limits."""

from collections.abc import Hashable
from typing import Any

import yaml

MAX_DEPTH = 32
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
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


def _as_typed(loader: _Loader, node: Any) -> Any:
    return loader.construct_scalar(node)


def _as_bool(loader: _Loader, node: Any) -> Any:
    text = _as_typed(loader, node)
    return loader.bool_values.get(text.lower(), text)


_Loader.add_constructor("tag:yaml.org,2002:bool", _as_bool)
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_typed)


def parse_yaml(text: str) -> Any:
    """Return the data in ``text``. Raises ``ValueError`` or ``yaml.YAMLError``."""
    # YAML refuses tabs as indentation, and reads a pasted no-break space as part of the key.
    lines = []
    for line in text.split("\n"):
        body = line.lstrip(" \t\xa0")
        indent = line[: len(line) - len(body)].replace("\xa0", " ").expandtabs(8)
        lines.append(indent + body.rstrip(" \t\xa0"))
    text = "\n".join(lines).replace(":\xa0", ": ")
    _check_limits(text)
    return yaml.load(text, Loader=_Loader)


def _check_limits(text: str) -> None:
    """Count the values as they would be with every alias written out, before any is built."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, Loader=_Loader):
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
