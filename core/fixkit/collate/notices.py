"""Where a ``Collator``'s warnings go: to the report inside a trainer, else to ``warnings``."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from fixkit.findings import Finding, Notify

_listener: ContextVar[Notify | None] = ContextVar("fixkit_collate_listener", default=None)


@contextlib.contextmanager
def listening(notify: Notify) -> Iterator[None]:
    """Send to ``notify`` what any ``Collator`` has to say while the block lasts."""
    token = _listener.set(notify)
    try:
        yield
    finally:
        _listener.reset(token)


class Notices:
    """Gives each warning once."""

    def __init__(self) -> None:
        self._given: set[Finding] = set()

    def warn(self, seen: str, done: str) -> None:
        finding = Finding("collate", "warning", seen, done, setting="collate")
        if (notify := _listener.get()) is not None:
            notify(finding)
        elif finding not in self._given:
            self._given.add(finding)
            warnings.warn(f"fixkit: {finding.message}", stacklevel=2)
