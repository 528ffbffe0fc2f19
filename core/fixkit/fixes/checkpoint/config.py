"""The ``checkpoint`` config section."""

from typing import Any

from fixkit.config.section import Section


class CheckpointConfig(Section):
    """Settings of the checkpoint fix."""

    copy_tied: bool = True
    """Whether a save that fails on tied tensors is made again with a copy under each name."""

    warn_resized: bool = True
    """Whether to warn that an adapter's base model needs its embeddings resized."""

    ignore: tuple[str, ...] = ()
    """Patterns, such as ``*.projector.*``, for tensors that the script saves and loads itself."""

    @classmethod
    def _read_ignore(cls, patterns: Any) -> Any:
        return (patterns,) if isinstance(patterns, str) else patterns
