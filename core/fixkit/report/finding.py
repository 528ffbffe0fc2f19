"""What a fix has to say about a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Status = Literal["fixed", "not_needed", "warning", "stopped"]
Effect = Literal["none", "same_result", "rescued", "changed_result"]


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
        effect: What it did to the run. ``same_result``: the run works without it, and gives the
            same values to rounding. ``rescued``: it would raise, or give NaN. ``changed_result``:
            it would run, with another result. ``none``: nothing was done.
        saved_bytes: The size of the largest tensor that it kept a training step from storing.
    """

    fix: str
    status: Status
    seen: str
    done: str = ""
    setting: str = ""
    topic: str = ""
    effect: Effect = "none"
    saved_bytes: int = 0

    @property
    def message(self) -> str:
        """What was seen and what was done."""
        return f"{self.seen} {self.done}".strip()


Notify = Callable[[Finding], None]

SAMPLE_TOPIC = "sample"
"""A collate finding on this topic is no row. Its ``seen`` becomes ``Report.sample``."""

OTHER_SAMPLE_TOPIC = "sample of any loader"
"""The same, for a loader that is not known to be trained on. It yields to the first."""
