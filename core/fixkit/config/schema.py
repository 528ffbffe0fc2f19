"""The whole config. Each fix owns its section, next to its code."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fixkit.collate.config import CollateConfig
from fixkit.config.extensions import plugin_sections, read_extensions
from fixkit.config.problems import describe_problems, valid_keys
from fixkit.config.section import Section, Settings, beside_config
from fixkit.errors import ConfigError
from fixkit.health.config import HealthConfig
from fixkit.init.config import InitConfig
from fixkit.loss.config import LossConfig
from fixkit.precision.config import PrecisionConfig
from fixkit.render import printable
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


class Config(Settings, extra="allow"):
    """Every setting. The defaults need no file; ``fixkit.load_config`` reads one.

    The section of a third-party plugin is an attribute too.
    """

    init: InitConfig = InitConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    precision: PrecisionConfig = PrecisionConfig()
    loss: LossConfig = LossConfig()
    collate: CollateConfig = CollateConfig()
    health: HealthConfig = HealthConfig()
    report: ReportConfig = ReportConfig()

    def __init__(self, /, **sections: Any) -> None:
        self._fill(sections, "The config")

    # Without this mark pydantic would validate through __init__.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def _of(cls, data: Mapping[Any, Any], origin: str) -> "Config":
        made = cls.__new__(cls)
        made._fill({str(key): value for key, value in data.items()}, origin)
        return made

    def _fill(self, data: dict[str, Any], origin: str) -> None:
        try:
            Settings.__init__(self, **data)
        except ValidationError as error:
            problems = describe_problems(error, data, list(valid_keys(Config)))
            raise ConfigError(printable(f"{origin}: {problems}")) from None
        except ConfigError as error:
            raise ConfigError(printable(f"{origin}: {error}")) from None

    @classmethod
    def _read(cls, data: Any) -> Any:
        data = super()._read(data)
        return read_extensions(data, cls) if isinstance(data, Mapping) else data

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name.startswith("_") or name not in (sections := plugin_sections()[0]):
                raise AttributeError(f"The config has no section {name!r}.") from None
        return sections[name]()
