"""Whether a fix may act: the config's ``mode``, the keys that the user wrote, and the proof."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from fixkit.report.finding import Effect, Finding

_ALLOWED: dict[str, tuple[Effect, ...]] = {
    "fix": ("none", "same_result", "rescued", "changed_result"),
    "exact": ("none", "same_result", "rescued"),
    "observe": ("none",),
}
_MODE_ADVICE = {
    "exact": "`mode: exact` leaves that, since it changes the result. `mode: fix` would {would}.",
    "observe": "`mode: observe` changes nothing. `mode: fix` would {would}.",
}


@dataclass(frozen=True)
class Policy:
    """What the fixes may do to a run. It pickles, so a collator can take it to a worker.

    Attributes:
        mode: ``fix``, ``exact`` or ``observe``.
        strict: Whether a warning stops the run.
        forced: The dotted keys that the user wrote as ``true``. Their changes need no proof.
    """

    mode: str = "fix"
    strict: bool = False
    forced: frozenset[str] = frozenset()

    @classmethod
    def of(cls, config: Any) -> Policy:
        """Return the policy of a ``Config``."""
        forced = frozenset(
            f"{name}.{key}"
            for name, section in config
            for key in getattr(section, "model_fields_set", ())
            if getattr(section, key, None) is True
        )
        return cls(config.mode, config.strict and config.mode != "observe", forced)

    @property
    def observes(self) -> bool:
        """Whether the run must stay as it is, bit for bit, and must not be stopped."""
        return self.mode == "observe"

    def allows(self, effect: Effect) -> bool:
        """Whether the mode allows a change with this effect."""
        return effect in _ALLOWED[self.mode]

    def decide(self, change: Finding, would: str, *, doubt: str = "") -> Finding:
        """Return ``change`` if it may be made, and otherwise the warning to report in its place.

        Args:
            change: The ``fixed`` finding that the change would get, with its effect and setting.
            would: The change as a verb phrase, such as "restore the EOS by position".
            doubt: If the change is not proved, why not, in whole sentences.
        """
        if doubt and change.setting not in self.forced:
            needs = "" if self.allows(change.effect) else " and `mode: fix`"
            done = f"{doubt} Nothing was changed. To {would}, set `{change.setting}: true`{needs}."
        elif not self.allows(change.effect):
            done = _MODE_ADVICE[self.mode].format(would=would)
        else:
            return change
        return dataclasses.replace(
            change, status="warning", done=done, effect="none", saved_bytes=0
        )
