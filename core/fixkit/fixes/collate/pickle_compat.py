"""Lets a ``Collator`` or a guard that fixkit 0.1 pickled load with today's attribute names."""

from typing import Any

_RENAMED = {
    "_facts": "_info",
    "_holder": "_processor",
    "_notices": "_reporter",
    "_rows": "_totals",
    "_tally": "_counter",
    "_tolerance": "_support",
    "arguments": "forward_args",
    "context": "max_positions",
    "left": "pads_left",
    "looks_ahead": "bidirectional",
    "not_left": "left_problem",
    "not_right": "right_problem",
    "terminators": "end_of_turn_ids",
    "vocabulary": "vocab_size",
    "way": "method",
    "widest": "max_width",
    "window": "sliding_window",
}


class RenamedAttributes:
    """Base of the pickled classes that have renamed an attribute. It suits frozen ones too."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({_RENAMED.get(name, name): value for name, value in state.items()})


class Retired:
    """Takes the place of a part of a pickled guard that nothing reads any more."""
