"""Reports what became of one head's logits."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from types import FrameType

import torch

from fixkit.report.finding import Finding, Notify, Status

_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
)
_MOST_PLACES = 5


class _Call(threading.local):
    name: str | None = None
    """The torch function that the user's code is calling on deferred logits, if any."""


current_call = _Call()


class Witness:
    """Turns events into findings, each kind once."""

    def __init__(self, head: str, notify: Notify) -> None:
        self.notify = notify
        self.head_has_run = False
        self.name = head
        self._has_deferred = False
        self._said: set[str] = set()
        self._places: set[tuple[str, str]] = set()

    def attached(self, width: int) -> None:
        """The hooks are in place and no batch has come yet."""
        self._say(
            "attached",
            "fixed",
            f"{self.name} makes {width:,} logits for every token.",
            "They are now deferred, so that losses on them run in chunks.",
            topic=self.name,
        )

    def too_small(self, tokens: int, width: int) -> None:
        """The head ran as usual, because chunks would have saved nothing."""
        if not self._has_deferred and "warned" not in self._said:
            seen = f"The logits, {tokens:,} x {width:,}, are too small to gain from chunks."
            self._say("small", "not_needed", seen, topic=self.name)

    def deferred(self) -> None:
        """The head returned deferred logits."""
        self._has_deferred = True

    def chunked(self, tokens: int, width: int, chunk: int) -> None:
        """A reduction ran in chunks."""
        self._say(
            "chunked",
            "fixed",
            f"{self.name} would make {tokens:,} x {width:,} logits, "
            f"{tokens * width * 4 / 2**20:,.1f} MiB for each fp32 copy.",
            f"{current_call.name} ran on them in chunks of {chunk:,} tokens.",
            topic="" if "warned" in self._said else self.name,
        )

    def stepped_aside(self, reason: str) -> None:
        """The head cannot be deferred."""
        self._warn(reason, f"{self.name} {reason}.", "The loss runs as it does without fixkit.")

    def materialized(self, operation: str) -> None:
        """Something needed the full logits."""
        operation = current_call.name or operation
        place = _callers_line()
        if (operation, place) in self._places or len(self._places) >= _MOST_PLACES:
            return
        self._places.add((operation, place))
        self._warn(
            f"{operation} {place}",
            f"{operation} at {place} needs the full logits.",
            "They were computed: the result is the usual one, and so is the memory.",
        )

    def _warn(self, key: str, seen: str, done: str) -> None:
        # The first warning takes the place of the promise made on attaching.
        topic = "" if self._said & {"warned", "chunked"} else self.name
        self._said.add("warned")
        self._say(key, "warning", seen, done, topic=topic)

    def _say(self, key: str, status: Status, seen: str, done: str = "", *, topic: str) -> None:
        if key not in self._said:
            self._said.add(key)
            setting = "loss" if status == "warning" else "loss.chunk_tokens"
            self.notify(Finding("loss", status, seen, done, setting, topic))


def _callers_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    if frame is None:
        return "the backward pass"
    folder, name = os.path.split(frame.f_code.co_filename)
    return f"{os.path.join(os.path.basename(folder), name)}:{frame.f_lineno}"
