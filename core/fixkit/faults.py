"""Keeps a fault in fixkit's own code from ending a run, where the run is safe without it."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fixkit.errors import FixkitError
from fixkit.report.finding import Finding, Notify

RAISE_VARIABLE = "FIXKIT_RAISE_FAULTS"
FAULT_TOPIC = "fault"

_UNSAFE = "_fixkit_unsafe_to_ignore"


@dataclass
class Attempt:
    """What ``safety_net`` yields. ``failed`` is set once it has caught a fault."""

    failed: bool = False


@contextlib.contextmanager
def safety_net(notify: Notify, fix: str, lost: str) -> Iterator[Attempt]:
    """Turn an unexpected error in the block into a warning, and go on after the block.

    The block must leave the run as it was if it fails, and no other rank may be waiting for it.
    Put the parts of which that is not true, and calls of the user's code whose errors are theirs to
    see, in ``no_safety_net``. A ``FixkitError`` is a deliberate stop, and passes.

    Args:
        notify: Gets the warning.
        fix: The fix's name.
        lost: What the run goes without, as in "the health check".
    """
    attempt = Attempt()
    try:
        yield attempt
    except FixkitError:
        raise
    except Exception as error:
        if getattr(error, _UNSAFE, False) or os.environ.get(RAISE_VARIABLE) == "1":
            raise
        attempt.failed = True
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".rstrip(". :")
        seen = f"fixkit's own code failed ({cause}, at {Path(frame.filename).name}:{frame.lineno})."
        done = f"The run goes on without {lost}. {RAISE_VARIABLE}=1 shows the traceback."
        notify(Finding(fix, "warning", seen, done, fix, f"{FAULT_TOPIC}: {lost}"))


@contextlib.contextmanager
def no_safety_net() -> Iterator[None]:
    """Let an error in the block through any ``safety_net``, with its type and traceback."""
    try:
        yield
    except Exception as error:
        vars(error)[_UNSAFE] = True
        raise
