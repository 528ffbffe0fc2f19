"""A proposed change, which becomes a finding once its setting has allowed or forbidden it."""

from collections.abc import Callable
from dataclasses import dataclass

from fixkit.report.finding import Finding


@dataclass(frozen=True)
class Change:
    """A fix for one problem, not yet applied.

    Attributes:
        seen: What is wrong.
        done: What ``apply`` does about it.
        apply: Applies the change.
    """

    seen: str
    done: str
    apply: Callable[[], object]

    def apply_if(self, option: str, allowed: bool) -> Finding:
        """Apply the change if its ``option`` is on, and return the finding."""
        if not allowed:
            return warning(self.seen, "It was left, as the settings ask.", option)
        self.apply()
        return Finding("tokenizer", "fixed", self.seen, self.done, f"tokenizer.{option}")


def warning(seen: str, advice: str, option: str = "", topic: str = "") -> Finding:
    """Return a warning of this fix. ``option`` is a key of its config section."""
    setting = f"tokenizer.{option}" if option else "tokenizer"
    return Finding("tokenizer", "warning", seen, advice, setting, topic)
