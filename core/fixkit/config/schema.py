"""``Config``: a section for each plugin that offers one, and the report's."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

import pluggy
from pydantic import ValidationError

from fixkit.common.text import printable
from fixkit.config.problems import describe_problems
from fixkit.config.pydantic_compat import Problem, fields_of, problems_in
from fixkit.config.section import Section, Sections, Settings, canonical
from fixkit.errors import ConfigError
from fixkit.plugins import NOT_INSTALLED, config_sections, find_plugins
from fixkit.report.config import ReportConfig
from fixkit.stages import stage_index

Kinds = Mapping[str, type[Section]]


Mode = Literal["fix", "exact", "observe"]


class _TopLevel(Settings):
    """The keys that are in no section."""

    mode: Mode = "fix"
    strict: bool = False


class Config(Sections):
    """Every setting. The defaults need no file; ``fixkit.load_config`` reads one.

    Each plugin's section is an attribute, whether the plugin is built in or not.
    """

    mode: Mode = "fix"
    """``exact`` never changes the result of a run that works; ``observe`` changes nothing."""

    strict: bool = False
    """Whether a warning stops the run."""

    def __init__(self, /, **sections: Any) -> None:
        made = validate_config(sections, "The config", kind=type(self))
        Sections.__setstate__(self, Sections.__getstate__(made))

    # Without this mark pydantic would validate through __init__.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        defaults, given = _read_sections(data, None, cls)
        return {**defaults, **given}

    def __getstate__(self) -> dict[Any, Any]:
        # Without the sections that nobody set, a pickle does not depend on every installed plugin.
        state = dict(super().__getstate__())
        table = "__pydantic_extra__" if "__pydantic_extra__" in state else "__dict__"
        state[table] = {k: v for k, v in state[table].items() if k in self.model_fields_set}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        made = self.model_construct(self.model_fields_set, **{**dict(Config()), **dict(self)})
        Sections.__setstate__(self, Sections.__getstate__(made))


def validate_config(
    data: Mapping[Any, Any],
    origin: str,
    plugins: pluggy.PluginManager | None = None,
    kind: type[Config] = Config,
) -> Config:
    """Return the config in ``data``. ``plugins`` may offer sections beside the installed ones."""
    try:
        defaults, given = _read_sections(data, plugins, kind)
    except ConfigError as error:
        raise ConfigError(printable(f"{origin}: {error}")) from None
    return kind.model_construct(set(given), **{**defaults, **given})


def with_defaults(config: Config, plugins: pluggy.PluginManager) -> Config:
    """Return ``config`` with a section for each plugin that has joined since it was read."""
    given = dict(config)
    missing = _defaults({name: kind for name, kind in _kinds(plugins).items() if name not in given})
    if not missing:
        return config
    return config.model_construct(config.model_fields_set, **given, **missing)


def valid_keys(kinds: Kinds) -> list[str]:
    """Return every section and every dotted key."""
    keys = [key for n, kind in kinds.items() for key in (n, *(f"{n}.{f}" for f in fields_of(kind)))]
    return [*keys, *fields_of(_TopLevel)]


def _kinds(plugins: pluggy.PluginManager) -> dict[str, type[Section]]:
    offered = config_sections(plugins)
    return {name: offered[name][1] for name in sorted(offered, key=stage_index)}


def _defaults(kinds: Kinds) -> dict[str, Section]:
    sections = {}
    for name, kind in kinds.items():
        with contextlib.suppress(ValidationError):  # One with a required key has no default.
            sections[name] = kind()
    return sections


def _read_sections(
    data: Mapping[Any, Any], plugins: pluggy.PluginManager | None, config: type[Config]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the default of every section, and the sections that ``data`` gives."""
    installed, entries = find_plugins()
    kinds = {**_kinds(installed), **_kinds(plugins or installed)}
    kinds["report"] = ReportConfig
    declared = {name: type(field.default) for name, field in fields_of(config).items()}
    kinds |= {name: kind for name, kind in declared.items() if issubclass(kind, Section)}
    failures = {canonical(e.name): e.reason for e in entries if e.error is not None}
    read: dict[str, Any] = {}
    problems: list[Problem] = []
    for key, value in data.items():
        name = canonical(key)
        if name in read:
            problems.append(Problem("ours", (), f"the key '{name}' is given twice; keep one"))
        elif name in fields_of(_TopLevel):
            read[name] = _read_top_level(name, value, problems)
        elif name in kinds:
            read[name] = _read_section(kinds[name], name, value, problems)
        elif name in failures:
            read[name] = _read_section(Section, name, _only_enabled(value), problems)
            if read[name].enabled:
                raise ConfigError(
                    f"The section '{name}' asks for a plugin that did not load ({failures[name]}). "
                    f"Repair its package, or write `{name}: false`."
                )
        elif not entries:
            raise ConfigError(NOT_INSTALLED)
        else:
            problems.append(Problem("unknown", (str(key),), ""))
    if problems:
        raise ConfigError(describe_problems(problems, data, valid_keys(kinds)))
    return _defaults(kinds), read


def _read_top_level(name: str, value: Any, problems: list[Problem]) -> Any:
    try:
        return getattr(_TopLevel.model_validate({} if value is None else {name: value}), name)
    except ValidationError as error:
        problems += problems_in(error)
        return None


def _read_section(kind: type[Section], name: str, value: Any, problems: list[Problem]) -> Section:
    """Return the section, or a placeholder after adding what is wrong to ``problems``."""
    if isinstance(value, kind):
        return value
    try:
        return kind(**kind._read({} if value is None else value))
    except ValidationError as error:
        problems += (found._replace(path=(name, *found.path)) for found in problems_in(error))
    except ValueError as error:
        problems.append(Problem("ours", (name,), str(error)))
    return Section(enabled=False)


def _only_enabled(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if canonical(key) == "enabled"}
    return value
