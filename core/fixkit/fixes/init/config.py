"""The ``init`` config section."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from fixkit.common.checkpoint_files import HubRevision, is_hub_id
from fixkit.config.section import Section, beside_config

if TYPE_CHECKING:
    _Source = Path | str | Mapping[str, Any] | None
else:
    _Source = Any  # pydantic would copy a state dict, and make a path of a hub id.


class InitConfig(Section):
    """Settings of the init fix."""

    weights: _Source = Field(default=None, repr=False)
    """A file, a folder, a hub id or a state dict to load into the model, once."""

    revision: str | None = None
    """The branch, tag or commit of the hub repository that ``weights`` names. None: main."""

    overwrite: bool | None = None
    """Whether ``weights`` replaces values that a model has. None: unless they may be its result."""

    module: str | None = None
    """The dotted name of the submodule that gets ``weights``. None: the whole model."""

    initialize: tuple[str, ...] = ()
    """Patterns, such as ``score.*``, for new tensors that ``weights`` may lack."""

    load_into_meta: bool = True
    """Whether, a ``load_state_dict`` into meta tensors takes effect, where torch is patched."""

    repair: bool = True
    """Whether ties and non-persistent buffers are checked and restored after the script's load."""

    check_optimizer: bool = True
    """Whether an optimizer that holds replaced parameters is rebound, or stops the run."""

    check_loads: bool = True
    """Whether a load that did not do what it was meant to, such as match keys, gets a warning."""

    @property
    def source(self) -> Any:
        """``weights``, at its ``revision``."""
        return HubRevision(str(self.weights), self.revision) if self.revision else self.weights

    @classmethod
    def _read(cls, data: Any) -> Any:
        data = super()._read(data)
        has_revision = isinstance(data, Mapping) and data.get("revision") is not None
        if has_revision and not isinstance(cls._read_weights(data.get("weights")), str):
            raise ValueError("`revision` needs a hub id in `weights`; give one, or leave it out")
        return data

    @classmethod
    def _read_revision(cls, name: Any) -> Any:
        if name is not None and (type(name) not in (str, int) or not str(name).strip()):
            raise ValueError(f"{name!r} is not a branch, a tag or a commit; write it in quotes")
        return None if name is None else str(name).strip()

    @classmethod
    def _read_weights(cls, source: Any) -> Any:
        if source is None or isinstance(source, Mapping):
            return source
        if not isinstance(source, str | os.PathLike) or not str(source).strip():
            raise ValueError(f"{source!r} is not a path, a hub id or a state dict")
        if isinstance(source, str) and is_hub_id(source, beside_config("")):
            return source
        return beside_config(Path(source)).absolute()

    @classmethod
    def _read_module(cls, name: Any) -> Any:
        if name is None:
            return None
        if type(name) not in (str, int) or not str(name).strip():  # An int is a list's child.
            raise ValueError(f"{name!r} is not the name of a submodule, such as 'student'")
        return str(name).strip()

    @classmethod
    def _read_initialize(cls, patterns: Any) -> Any:
        return (patterns,) if isinstance(patterns, str) else patterns
