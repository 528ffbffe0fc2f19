"""The ``report`` config section."""

import os
from pathlib import Path
from typing import Any

from fixkit.config.section import Section, beside_config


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
