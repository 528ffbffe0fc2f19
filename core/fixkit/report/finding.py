"""What a fix has to say about a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Status = Literal["fixed", "not_needed", "warning", "stopped"]


@dataclass(frozen=True)
class Finding:
    """One line of a report.

    Attributes:
        fix: Name of the fix, which is also its config section.
        status: The outcome. A fix that is skipped gives a ``warning``.
        seen: What was observed, in whole sentences.
        done: What was done about it or, for a warning, what the user can do.
        setting: The config key that controls it, such as ``loss.chunk_tokens``.
        topic: If not empty, a later finding of this fix on the same topic replaces this one.
    """

    fix: str
    status: Status
    seen: str
    done: str = ""
    setting: str = ""
    topic: str = ""

    @property
    def message(self) -> str:
        """What was seen and what was done."""
        return f"{self.seen} {self.done}".strip()


Notify = Callable[[Finding], None]
