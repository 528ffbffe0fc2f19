"""The ``collate`` config section."""

from fixkit.config.section import Section


class CollateConfig(Section):
    """Settings of the collate fix."""
