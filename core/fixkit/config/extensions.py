"""The config sections that third-party plugins bring."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fixkit.config.model import Model, fields_of
from fixkit.config.problems import describe_problems, describe_unknown, valid_keys
from fixkit.config.section import Section, canonical
from fixkit.errors import ConfigError


def plugin_sections() -> tuple[dict[str, type[Section]], dict[str, str]]:
    """Return the sections of the installed plugins, and why each other plugin did not load."""
    from fixkit.manager import find_plugins

    manager, entries = find_plugins()
    offered = manager.hook.fixkit_add_config()
    sections = {canonical(name): kind for each in offered for name, kind in each.items()}
    return sections, {canonical(e.name): e.reason for e in entries if e.error is not None}


def read_extensions(data: Mapping[str, Any], config: type[Model]) -> dict[str, Any]:
    """Return ``data`` with each key that ``config`` lacks read as a plugin's section."""
    read = {key: value for key, value in data.items() if key in fields_of(config)}
    if len(read) == len(data):
        return read
    sections, failures = plugin_sections()
    keys = [*valid_keys(config), *sections]
    keys += [f"{name}.{key}" for name, kind in sections.items() for key in valid_keys(kind)]
    for key, value in data.items():
        name = canonical(key)
        if key in fields_of(config):
            continue
        if name in read:
            raise ConfigError(f"The key '{name}' is given twice; keep one.")
        if name in sections:
            read[name] = _section(sections[name], name, value, keys)
        elif name not in failures:
            raise ConfigError(describe_unknown(key, keys))
        elif _section(Section, name, _switch(value), keys).enabled:
            raise ConfigError(
                f"The section '{name}' asks for a plugin that did not load ({failures[name]}). "
                f"Repair its package, or write `{name}: false`."
            )
        else:
            read[name] = Section(enabled=False)
    return read


def _section(kind: type[Section], name: str, value: Any, keys: list[str]) -> Section:
    if isinstance(value, kind):
        return value
    try:
        return kind(**kind._read({} if value is None else value))
    except ValidationError as error:
        raise ConfigError(describe_problems(error, {name: value}, keys, (name,))) from None
    except ValueError as error:
        raise ConfigError(f"In '{name}', {error}.") from None


def _switch(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if canonical(key) == "enabled"}
    return value
