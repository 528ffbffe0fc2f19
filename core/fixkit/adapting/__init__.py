"""What adapters have in common: facts about a run's objects, and ways into one object's methods."""

from fixkit.adapting.collators import without_guard
from fixkit.adapting.facts import holds, on_meta, rereading_if_cast
from fixkit.adapting.overrides import Overrides
from fixkit.adapting.parts import Parts
from fixkit.adapting.tokenizers import tokenizer_of
from fixkit.adapting.wrapping import Method, Wrapped, is_spawning

__all__ = [
    "Method",
    "Overrides",
    "Parts",
    "Wrapped",
    "holds",
    "is_spawning",
    "on_meta",
    "rereading_if_cast",
    "tokenizer_of",
    "without_guard",
]
