"""Which releases of Ludwig are tested, and what to say about the others."""

from __future__ import annotations

import importlib
import re
import sys
from types import ModuleType

import fixkit

SUPPORTED = ">=0.10.4,<0.11 or >=0.17.10,<0.18"
TESTED = "Ludwig 0.17.10 on Python 3.12, and 0.10.4 on Python 3.10"

_FIRST_PATCH = {(0, 10): 4, (0, 17): 10}


def installed() -> str:
    """Return the version of the Ludwig that is imported."""
    return str(getattr(sys.modules["ludwig"], "__version__", "of unknown version"))


def is_supported(version: str) -> bool:
    """Whether ``version`` is within ``SUPPORTED``."""
    if (match := re.match(r"(\d+)\.(\d+)\.(\d+)", version)) is None:
        return False
    major, minor, patch = map(int, match.groups())
    return patch >= _FIRST_PATCH.get((major, minor), patch + 1)


def remedy() -> str:
    """Return how to install a supported release on this Python."""
    if sys.version_info >= (3, 12):
        return "Install 'ludwig>=0.17.10,<0.18'."
    python = f"{sys.version_info[0]}.{sys.version_info[1]}"
    return (
        f"Ludwig 0.17 cannot be installed on this Python {python}, where an installer picks an "
        "old release with no warning. Use Python 3.12, or ludwig==0.10.4 on Python 3.10."
    )


def import_api() -> ModuleType:
    """Import ``ludwig.api``."""
    try:
        return importlib.import_module("ludwig.api")
    except ImportError as error:
        raise fixkit.FixkitError(f"Ludwig cannot be imported: {error}. {remedy()}") from error
