"""The ``precision`` config section."""

from fixkit.config.section import Section


class PrecisionConfig(Section):
    """Settings of the precision fix."""

    exact_buffers: bool = True
    """Whether an upcast also recomputes the buffers that ``half()`` rounded, as rotary ones are."""
