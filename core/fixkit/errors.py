"""The errors that fixkit raises."""


class FixkitError(Exception):
    """Base of every error of ours. Its text names the cause and the remedy."""


class ConfigError(FixkitError):
    """A config that cannot be found, parsed or understood."""
