"""The ``tokenizer`` config section."""

from fixkit.config.section import Section


class TokenizerConfig(Section):
    """Settings of the tokenizer fix."""
