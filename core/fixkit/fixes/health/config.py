"""The ``health`` config section."""

from fixkit.config.section import Section


class HealthConfig(Section):
    """Settings of the health check."""
