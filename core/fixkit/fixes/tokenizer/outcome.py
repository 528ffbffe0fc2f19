"""The findings of this fix, and the step that turns a change into one."""

from collections.abc import Callable
from dataclasses import dataclass

from fixkit.report.finding import Finding


@dataclass(frozen=True)
class Change:
    """Something to put right.

    Attributes:
        seen: What is wrong.
        done: What ``make`` does about it.
        make: Makes the change.
    """

    seen: str
    done: str
    make: Callable[[], object]

    def settle(self, switch: str, allowed: bool) -> Finding:
        """Make the change if its switch allows, and say what happened."""
        if not allowed:
            return warning(self.seen, "It was left, as the settings ask.", switch)
        self.make()
        return Finding("tokenizer", "fixed", self.seen, self.done, f"tokenizer.{switch}")


def warning(seen: str, advice: str, switch: str = "", topic: str = "") -> Finding:
    setting = f"tokenizer.{switch}" if switch else "tokenizer"
    return Finding("tokenizer", "warning", seen, advice, setting, topic)
