"""Carries findings from data-loader workers back to the process that owns the report."""

import contextlib
import dataclasses
import json
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

from fixkit.report.finding import Finding, Notify


class Relay:
    """A picklable ``notify``: direct in the process that made it, through a file from any other."""

    def __init__(self, notify: Notify) -> None:
        handle, name = tempfile.mkstemp(prefix="fixkit-findings-")
        os.close(handle)
        self._notify: Notify | None = notify
        self._path = Path(name)
        self._owner = os.getpid()
        self._read_to = 0
        self._sent: set[Finding] = set()
        weakref.finalize(self, _remove, self._path, self._owner)

    def __call__(self, finding: Finding) -> None:
        if self._notify is not None and os.getpid() == self._owner:
            self._notify(finding)
        elif finding not in self._sent:
            self._sent.add(finding)
            line = json.dumps(dataclasses.asdict(finding)) + "\n"
            # The disk may be full, or a pickled collator may outlive the run that made the file.
            with contextlib.suppress(OSError):
                handle = os.open(self._path, os.O_WRONLY | os.O_APPEND)
                os.write(handle, line.encode())
                os.close(handle)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_notify": None}

    def collect(self) -> list[Finding]:
        """Return the findings that other processes have sent since the last call."""
        try:
            if os.stat(self._path).st_size == self._read_to:
                return []
            with self._path.open("rb") as file:
                file.seek(self._read_to)
                text = file.read()
        except FileNotFoundError:
            return []
        complete = text[: text.rfind(b"\n") + 1]
        self._read_to += len(complete)
        return [Finding(**json.loads(line)) for line in complete.splitlines()]


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
