"""The columns of a batch of text: its tokens, its other numbers, and what stays text."""

from collections.abc import Callable
from typing import Any

from fixkit.errors import FixkitError
from fixkit.fixes.collate.columns import Columns, top_columns
from fixkit.fixes.collate.layout import Rules, lay_out
from fixkit.fixes.collate.names import IDS, IGNORE, LABELS, TEXT_COLUMNS
from fixkit.fixes.collate.text.encoder import Encoder
from fixkit.fixes.collate.text.rows import Row, TextBatch, is_numeric


def encoded_columns(rows: list[Row], encode: Encoder) -> Columns:
    """Return the tokens of ``rows``, and the columns that hold numbers in all of them."""
    kept = [
        key
        for key in rows[0]
        if key not in TEXT_COLUMNS and all(is_numeric(row.get(key)) for row in rows)
    ]
    samples = []
    for number, row in enumerate(rows):
        try:
            samples.append({**encode(row), **{key: row[key] for key in kept}})
        except FixkitError as error:
            raise FixkitError(f"Row {number}: {error}") from error.__cause__
        for key in (LABELS, "label"):
            if row.get(key) is not None and key not in kept:
                raise FixkitError(
                    f"Row {number}, key {key!r}, is not a number in every row. Turn classes into "
                    "numbers, or drop the key to train on the text."
                )
    return top_columns(samples)


def count_without_target(columns: Columns, shifted: bool) -> int:
    """Count the samples that have labels for their tokens, but none that is trained."""
    return sum(
        isinstance(labels, list) and labels[shifted:].count(IGNORE) == len(labels[shifted:])
        for labels in map(_listed, columns.get(LABELS, ()) if IDS in columns else ())
    )


def with_text(batch: dict[Any, Any], rows: list[Row], rules: Rules) -> TextBatch:
    """Return ``batch``, in which the columns of ``rows`` that it lacks can still be read."""
    result = TextBatch(batch)
    keys = dict.fromkeys(key for row in rows for key in row if key not in batch)
    result.text = {key: _column(key, [row.get(key) for row in rows], rules) for key in keys}
    return result


def _column(key: Any, values: list[Any], rules: Rules) -> Any:
    try:
        return lay_out({key: values}, rules)[key]
    except FixkitError:  # Messages need not have the same keys.
        return values


def _listed(value: Any) -> Any:
    tolist: Callable[[], Any] | None = getattr(value, "tolist", None)
    return value if tolist is None else tolist()
