"""The base of every config section, and their container."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from fixkit.config.pydantic_compat import Model, fields_of

_folder: ContextVar[Path | None] = ContextVar("folder", default=None)
_hints: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


class Settings(Model):
    """Settings whose keys and choices may be in any letter case, with dashes or underscores.

    A class method ``_read_<field>`` gets that field's value first, and may raise ``ValueError``.
    """

    @classmethod
    def _read(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        tidy: dict[str, Any] = {}
        for typed_key, item in data.items():
            key = canonical(typed_key)
            if key in tidy:
                raise ValueError(f"the key '{key}' is given twice; keep one")
            tidy[key if key in fields_of(cls) else str(typed_key)] = item
        return tidy

    @classmethod
    def _read_field(cls, name: str, value: Any) -> Any:
        kind = _hints(cls)[name]
        kinds = {kind, *get_args(kind)}
        if isinstance(value, str) and get_origin(kind) is Literal:
            value = canonical(value) if canonical(value) in kinds else value
        elif isinstance(value, str) and kinds & {int, float, bool}:
            value = read_number(value)
        if isinstance(value, float) and int in kinds and not value.is_integer():
            raise ValueError(f"{value} is not a whole number")
        reader = getattr(cls, f"_read_{name}", None)
        return value if reader is None else reader(value)


class Section(Settings):
    """The settings of one fix. ``section: false`` is short for ``enabled: false``."""

    enabled: bool = True
    """Whether the fix runs."""

    @classmethod
    def _read(cls, data: Any) -> Any:
        if isinstance(data, bool | int | str):
            return {"enabled": data}
        if not isinstance(data, Mapping | cls):
            raise ValueError("give its settings as keys and values, or `false` to turn it off")
        return super()._read(data)


class Sections(Model, extra="allow"):
    """Sections by name, as attributes. Which ones there are is up to the plugins."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            raise AttributeError(f"The config has no section {name!r}.") from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "__pydantic_extra__" in state:  # In pickle format 1 the built-in sections are fields.
            fields, stored = fields_of(type(self)), dict(state["__dict__"])
            moved = {name: stored.pop(name) for name in list(stored) if name not in fields}
            extra = {**moved, **(state["__pydantic_extra__"] or {})}
            state = {**state, "__dict__": stored, "__pydantic_extra__": extra}
        super().__setstate__(state)


@contextlib.contextmanager
def read_from(folder: Path | None) -> Iterator[None]:
    """Say in which folder the config file is, while it is validated."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def beside_config(path: str | Path) -> Path:
    """Expand ``~``, and start a relative path at the folder of the config file, if any."""
    try:
        return (_folder.get() or Path()) / Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{path} starts at the home of an unknown user; spell it out") from None


def read_number(text: str) -> Any:
    """Return the number that ``text`` spells, or else the text. YAML leaves numbers as typed."""
    for read in (int, lambda digits: int(digits, 0), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def canonical(word: object) -> str:
    """Return a key or a choice as the schema spells it."""
    return str(word).strip().lower().replace("-", "_")
