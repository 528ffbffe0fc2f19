"""Tells the rows that hold text to tokenize from those that are collated as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.facts import Facts
from fixkit.fixes.collate.names import CONVERSATIONS, IDS, Role, role
from fixkit.fixes.collate.text.messages import is_conversation
from fixkit.fixes.collate.values import first_leaf, is_array, is_number, is_sequence, members

Row = Mapping[Any, Any]


class TextBatch(dict[Any, Any]):
    """A batch whose text is not among its keys, so that a model never gets it, but can be read."""

    text: Mapping[Any, Any] = {}

    def __missing__(self, key: Any) -> Any:
        return self.text[key]


def text_rows(samples: Sequence[Any], facts: Facts) -> list[Row] | None:
    """Return the samples as mappings if they hold text and no token ids."""
    if not facts.accepts(IDS):
        return None
    rows = [_row(sample) for sample in samples]
    if any(role(key) is Role.TOKENS and is_sequence(row[key]) for row in rows for key in row):
        return None
    sources = [source_of(row) for row in rows]
    if not any(sources) or any(key in (facts.arguments or ()) for key in sources):
        return None
    if None in sources:
        raise FixkitError(
            f"Row {sources.index(None)} has no 'messages', 'prompt' and 'completion', or 'text', "
            "as other rows of its batch have. Give it one of them, or drop it."
        )
    # Text beside an array, such as an image, is a caption for the user's own code to read.
    arrays = any(is_sequence(value) and is_numeric(value) for value in rows[0].values())
    return None if arrays and set(sources) == {"text"} else rows


def source_of(row: Row) -> str | None:
    """Return the key that tells what kind of text a row holds."""
    for key in CONVERSATIONS:
        if is_conversation(row.get(key)):
            return key
    pair = row.get("prompt"), row.get("completion")
    if all(isinstance(half, str) or is_conversation(half) for half in pair):
        return "completion"
    return "text" if isinstance(row.get("text"), str) else None


def is_numeric(value: Any) -> bool:
    """Whether a value is a number, or an array or nested list of them."""
    leaf = first_leaf(value)
    return is_number(leaf) or is_array(leaf)


def _row(sample: Any) -> Row:
    if isinstance(sample, str):
        return {"text": sample}
    named = members(sample)
    if named is None:
        return {"messages": sample} if is_conversation(sample) else {}
    return named
