"""The ``precision`` config section."""

from fixkit.config.section import Section


class PrecisionConfig(Section):
    """Settings of the precision fix."""
