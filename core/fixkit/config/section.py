"""The base of every config section."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, model_validator


class Settings(BaseModel):
    """Settings whose keys and choices may be in any letter case, with dashes or underscores."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        tidy: dict[str, Any] = {}
        for typed_key, item in value.items():
            key = _canonical(str(typed_key))
            field = cls.model_fields.get(key)
            if field is None:
                key = str(typed_key)
            elif key in tidy:
                raise ValueError(f"the key '{key}' is given twice; keep one")
            elif get_origin(field.annotation) is Literal and isinstance(item, str):
                item = _canonical(item) if _canonical(item) in get_args(field.annotation) else item
            tidy[key] = item
        return tidy


class Section(Settings):
    """The settings of one fix. ``section: false`` is short for ``enabled: false``."""

    enabled: bool = True
    """Whether the fix runs."""

    @model_validator(mode="before")
    @classmethod
    def _expand_switch(cls, value: Any) -> Any:
        if value is None:
            return {}
        return {"enabled": value} if isinstance(value, bool | int | str) else value


def beside_config(path: str | Path, info: ValidationInfo) -> Path:
    """Expand ``~``, and start a relative path at the folder of the config file, if any."""
    folder: Path = (info.context or {}).get("folder", Path())
    return folder / Path(path).expanduser()


def _canonical(word: str) -> str:
    return word.strip().lower().replace("-", "_")
