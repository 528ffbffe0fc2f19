"""Reports what became of one head's logits.

A head's main finding has the head's name as its topic, so each new outcome replaces the last: the
hooks are on, the logits are too small, a loss ran in chunks, or something prevented that. Once it
holds a warning or a chunked loss, further outcomes get topics of their own.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

from fixkit.common.text import format_bytes
from fixkit.report.finding import Finding, Notify, Status

_MAX_CALL_SITES = 5


class _CurrentCall(threading.local):
    name: str | None = None
    """The torch function that the user's code is calling on deferred logits, if any."""


current_call = _CurrentCall()


class HeadReporter:
    """Turns the events of one head into findings, each kind once."""

    def __init__(self, name: str, notify: Notify) -> None:
        self.name = name
        self.notify = notify
        self.head_has_run = False
        self._has_deferred = False
        self._has_warned = False
        self._reported: set[str] = set()
        self._call_sites: set[tuple[str, str]] = set()

    def hooked(self, width: int) -> None:
        """The hooks are in place and no batch has come yet."""
        seen = f"{self.name} makes {width:,} logits for every token."
        done = "They are now deferred, so that losses on them run in chunks."
        self._report("hooked", "fixed", seen, done, topic=self.name)

    def too_small(self, tokens: int, width: int) -> None:
        """The head ran as usual, because chunks would have saved nothing."""
        if not self._has_deferred and not self._has_warned:
            seen = f"The logits, {tokens:,} x {width:,}, are too small to gain from chunks."
            self._report("too small", "not_needed", seen, topic=self.name)

    def deferred(self) -> None:
        """The head returned deferred logits."""
        self._has_deferred = True

    def chunked(self, tokens: int, width: int, chunk_size: int) -> None:
        """A reduction ran in chunks."""
        self._report(
            "chunked",
            "fixed",
            f"{self.name} would make {tokens:,} x {width:,} logits, "
            f"{format_bytes(tokens * width * 4)} for each fp32 copy.",
            f"{current_call.name} ran on them in chunks of {chunk_size:,} tokens.",
            topic=f"chunked: {self.name}" if self._has_warned else self.name,
        )

    def skipped(self, reason: str) -> None:
        """The head cannot be deferred. ``reason`` follows its name in a sentence."""
        seen = f"{self.name} {reason}"
        self._warn(f"skipped: {seen}", f"{seen}.", "The loss runs as it does without fixkit.")

    def materialized(self, operation: str) -> None:
        """Something needed the full logits."""
        operation = current_call.name or operation
        line = _users_line()
        if (operation, line) in self._call_sites or len(self._call_sites) >= _MAX_CALL_SITES:
            return
        self._call_sites.add((operation, line))
        self._warn(
            f"full logits: {operation} at {line}",
            f"{operation} at {line} needs the full logits.",
            "They were computed: the result is the usual one, and so is the memory.",
        )

    def _warn(self, kind: str, seen: str, done: str) -> None:
        # A first warning replaces the finding of ``hooked``, which it proves wrong.
        topic = kind if self._has_warned or "chunked" in self._reported else self.name
        self._has_warned = True
        self._report(kind, "warning", seen, done, topic=topic)

    def _report(self, kind: str, status: Status, seen: str, done: str = "", *, topic: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            setting = "loss" if status == "warning" else "loss.chunk_tokens"
            self.notify(Finding("loss", status, seen, done, setting, topic))


def _users_line() -> str:
    """Return the innermost line on the stack that is neither in torch nor in this library."""
    libraries = {"torch", _top_package(__name__)}
    frame: FrameType | None = sys._getframe()
    while frame is not None and _top_package(frame.f_globals.get("__name__")) in libraries:
        frame = frame.f_back
    if frame is None:
        return "the backward pass"
    folder, name = os.path.split(frame.f_code.co_filename)
    return f"{os.path.join(os.path.basename(folder), name)}:{frame.f_lineno}"


def _top_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
