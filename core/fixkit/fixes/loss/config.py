"""The ``loss`` config section."""

from typing import Any

from pydantic import Field

from fixkit.config.section import Section


class LossConfig(Section):
    """Settings of the memory-safe loss."""

    chunk_tokens: int | None = Field(default=None, gt=0)
    """Tokens in one chunk, honoured exactly. By default it is chosen from device and shape."""

    head: str | None = None
    """Dotted name of the output head. By default the model declares it, or it is found."""

    weigh_by_tokens: bool = True
    """Whether gradient accumulation weights each microbatch and rank by its label tokens."""

    @classmethod
    def _read_chunk_tokens(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("give a number of tokens; `loss: false` turns the fix off")
        return None if isinstance(value, str) and value.lower() == "auto" else value
