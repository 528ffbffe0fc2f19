"""The errors that fixkit raises."""


class FixkitError(Exception):
    """Base of every error of ours. Its text names the cause and the remedy.

    Attributes:
        topic: The topic of the ``stopped`` finding that a report gets for it.
    """

    topic = ""


class ConfigError(FixkitError):
    """A config that cannot be found, parsed or understood."""
