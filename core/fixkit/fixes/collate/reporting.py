"""Where findings go: to the report inside a trainer, else to ``warnings``."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from fixkit.report.finding import Finding, Notify

_listener: ContextVar[Notify | None] = ContextVar("fixkit_collate_listener", default=None)


@contextlib.contextmanager
def listening(notify: Notify) -> Iterator[None]:
    """Send the warnings of any ``Collator`` to ``notify`` inside the block."""
    token = _listener.set(notify)
    try:
        yield
    finally:
        _listener.reset(token)


def in_trainer() -> bool:
    """Whether the caller runs inside a ``Guard``, which wraps a trainer's collators."""
    return _listener.get() is not None


class Reporter:
    """Issues a ``Collator``'s warnings, each once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, seen: str, done: str, topic: str = "") -> None:
        """Warn. In a report, a later warning on the same ``topic`` replaces this one."""
        finding = Finding("collate", "warning", seen, done, "collate", topic)
        if (notify := _listener.get()) is not None:
            notify(finding)
        elif (topic or finding.message) not in self._given:
            self._given.add(topic or finding.message)
            warnings.warn(f"fixkit: {finding.message}", stacklevel=2)


class NotifyOnce:
    """A ``notify`` that sends each finding once."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._sent: set[Finding] = set()

    def __call__(self, finding: Finding) -> None:
        if finding not in self._sent:
            self._sent.add(finding)
            self._notify(finding)
