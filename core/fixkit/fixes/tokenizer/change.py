"""A proposed change, which becomes a finding once its setting has allowed or forbidden it."""

from collections.abc import Callable
from dataclasses import dataclass

from fixkit.report.finding import Effect, Finding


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


def fixed(seen: str, done: str, option: str, effect: Effect = "changed_result") -> Finding:
    """Return the finding of a change. ``option`` is a key of this fix's config section."""
    return Finding("tokenizer", "fixed", seen, done, f"tokenizer.{option}", effect=effect)


def warning(seen: str, advice: str, option: str = "", topic: str = "") -> Finding:
    """Return a warning of this fix. ``option`` is a key of its config section."""
    setting = f"tokenizer.{option}" if option else "tokenizer"
    return Finding("tokenizer", "warning", seen, advice, setting, topic)
