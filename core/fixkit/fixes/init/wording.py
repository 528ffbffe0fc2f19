"""Phrases shared by this fix's findings and errors."""

from collections.abc import Iterable

_SHOWN = 5


def listed(names: Iterable[str]) -> str:
    """Return the first few names, and how many more there are."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(unique[:_SHOWN])
    return shown if len(unique) <= _SHOWN else f"{shown} and {len(unique) - _SHOWN:,} more"


def tensors(count: int) -> str:
    """Return '1 tensor' or '2 tensors'."""
    return f"{count:,} tensor{'' if count == 1 else 's'}"
