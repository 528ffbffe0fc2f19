"""The ``init`` config section."""

from fixkit.config.section import Section


class InitConfig(Section):
    """Settings of the init fix."""
