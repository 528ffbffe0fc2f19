"""The ``init`` config section."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from fixkit.config.section import Section, beside_config
from fixkit.init.hub import is_hub_id


class InitConfig(Section):
    """Settings of the init fix."""

    weights: Path | str | Mapping[str, Any] | None = Field(default=None, repr=False)
    """A file, a folder, a hub id or a state dict to load into the model, once."""

    initialize: tuple[str, ...] = ()
    """Patterns, such as ``score.*``, for new tensors that ``weights`` may lack."""

    load_into_meta: bool = True
    """Whether, under ``fixkit run``, a ``load_state_dict`` into meta tensors takes effect."""

    repair: bool = True
    """Whether ties and non-persistent buffers are checked and restored after the script's load."""

    check_optimizer: bool = True
    """Whether an optimizer that holds replaced parameters is rebound, or stops the run."""

    @field_validator("weights", mode="plain")
    @classmethod
    def _locate(cls, source: Any, info: ValidationInfo) -> Any:
        if source is None or isinstance(source, Mapping):
            return source
        if not isinstance(source, str | os.PathLike) or not str(source).strip():
            raise ValueError(f"{source!r} is not a path, a hub id or a state dict")
        if isinstance(source, str) and is_hub_id(source, beside_config("", info)):
            return source
        return beside_config(Path(source), info).absolute()

    @field_validator("initialize", mode="before")
    @classmethod
    def _allow_one(cls, patterns: Any) -> Any:
        return (patterns,) if isinstance(patterns, str) else patterns
