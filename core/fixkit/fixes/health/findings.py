"""Builds the errors and findings of the health check."""

from collections.abc import Sequence

from fixkit.common.modules import unwrapped_name
from fixkit.common.text import listed
from fixkit.errors import FixkitError
from fixkit.report.finding import Finding


def error(topic: str, message: str) -> FixkitError:
    """Return the error that stops a run."""
    stop = FixkitError(message)
    stop.topic = topic
    return stop


def explanation(topic: str, seen: str, done: str) -> Finding:
    """Return the cause of an error that torch has raised."""
    return Finding("health", "stopped", seen, done, "health", topic)


def warning(topic: str, seen: str, done: str) -> Finding:
    """Return a warning."""
    return Finding("health", "warning", seen, done, "health", topic)


def all_clear(topic: str, seen: str) -> Finding:
    """Return a ``not_needed`` finding. It withdraws a warning of the same topic."""
    return Finding("health", "not_needed", seen, setting="health", topic=topic)


def names(tensors: Sequence[str], most: int = 3) -> str:
    """List the first few names, as they were before any wrapper."""
    return listed(map(unwrapped_name, tensors), most)
