"""Pieces that the messages of the health check share."""

import re
from collections.abc import Sequence

from fixkit.report.finding import Finding

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the first few names, as the user knows them, and how many more there are."""
    shown = ", ".join(_WRAPPERS.sub("", name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def updates(count: int) -> str:
    return "the first update" if count == 1 else f"the first {count} updates"


def warning(seen: str, done: str, topic: str) -> Finding:
    return Finding("health", "warning", seen, done, "health", topic)
