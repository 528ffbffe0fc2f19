"""The ``precision`` config section."""

from typing import Literal

from fixkit.config.section import Section


class PrecisionConfig(Section):
    """Settings of the precision fix."""

    exact_buffers: bool = True
    """Whether an upcast also recomputes the buffers that ``half()`` rounded, such as RoPE's."""

    bf16_updates: Literal["keep", "fp32", "stochastic"] = "keep"
    """What to do about updates that are too small to change a bf16 weight."""

    optimizer_state: Literal["keep", "8bit"] = "keep"
    """Whether Adam's two moments are stored in 8 bits."""
