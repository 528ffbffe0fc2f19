"""Tells ``fixkit run`` that a process under it has applied the fixes."""

import contextlib
import os
from pathlib import Path

FOLDER_VARIABLE = "FIXKIT_RUN_FOLDER"
MARKER = "seen"


def mark_seen() -> None:
    """Leave the marker that ``fixkit run`` looks for when its command ends."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):  # The launcher has gone, or is on another machine.
            Path(folder, MARKER).touch()
