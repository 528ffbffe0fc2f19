"""The whole config. Each fix owns its section, next to its code."""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fixkit.collate.config import CollateConfig
from fixkit.config.problems import config_error
from fixkit.config.section import Section, Settings, beside_config
from fixkit.health.config import HealthConfig
from fixkit.init.config import InitConfig
from fixkit.loss.config import LossConfig
from fixkit.precision.config import PrecisionConfig
from fixkit.tokenizer.config import TokenizerConfig


class ReportConfig(Section):
    """Where the report goes."""

    enabled: bool = True
    """Whether the report prints on standard error."""

    path: Path | None = None
    """A file to write the report to, as JSON."""

    @classmethod
    def _read_path(cls, typed: Any) -> Any:
        if not isinstance(typed, str | os.PathLike):
            return typed
        path = beside_config(Path(typed)).absolute()
        if os.path.isdir(path):
            raise ValueError(f"{path} is a folder; name a file, such as {path / 'report.json'}")
        return path


class Config(Settings):
    """Every setting. The defaults need no file; ``fixkit.load_config`` reads one."""

    init: InitConfig = InitConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: PrecisionConfig = PrecisionConfig()
    loss: LossConfig = LossConfig()
    collate: CollateConfig = CollateConfig()
    health: HealthConfig = HealthConfig()
    report: ReportConfig = ReportConfig()

    def __init__(self, /, **sections: Any) -> None:
        try:
            super().__init__(**sections)
        except ValidationError as error:
            raise config_error(error, Config, sections, "The config") from None

    # Without this mark pydantic would validate through __init__.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]
