"""Pieces of messages: lists of names, plurals, sizes, and users' text made safe to print."""

from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 5) -> str:
    """Return the first few names, and how many more there are."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(unique[:most])
    return shown if len(unique) <= most else f"{shown} and {len(unique) - most:,} more"


def plural(count: int, noun: str) -> str:
    """Return '1 tensor' or '2 tensors'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_bytes(count: float) -> str:
    """Return a number of bytes in a unit that suits it."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"


def dtype_name(dtype: object) -> str:
    """Return 'float32' for ``torch.float32``."""
    return str(dtype).removeprefix("torch.")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
