"""Reads the samples of a JSON, JSON Lines or CSV file, each with the line on which it starts."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from fixkit.errors import FixkitError

Rows = Iterator[tuple[int, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEADER_LINES = 20
_LONGEST_CELL = 2**31 - 1


def read_rows(path: Path, columns: Collection[str]) -> Rows:
    """Yield each sample and its line. A table's header is the first line with one of ``columns``.

    Raises:
        FixkitError: If the file cannot be read, with the line, the cause and the remedy.
    """
    readers: dict[str, Callable[[TextIO, Collection[str]], Rows]] = {
        ".json": _json,
        **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
        **dict.fromkeys((".csv", ".tsv"), _table),
    }
    if (read := readers.get(path.suffix.lower())) is None:
        raise FixkitError("Its name does not end in .json, .jsonl or .csv. Save it as one of them.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from read(file, columns)
    except OSError as error:
        raise FixkitError(f"It cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            line = next((n for n, text in enumerate(file, 1) if _UNDECODED.search(text)), 1)
        raise FixkitError(
            f"Line {line:,} is not UTF-8 text. Save the file as UTF-8; in Excel, as 'CSV UTF-8'."
        ) from error


def _json_lines(file: TextIO, columns: Collection[str]) -> Rows:
    is_list = file.read(1) == "["
    file.seek(0)
    if is_list:  # Either name is used for either form.
        yield from _json(file, columns)
        return
    for line, text in enumerate(file, 1):
        if text.strip():
            try:
                yield line, json.loads(text)
            except (ValueError, RecursionError) as error:
                remedy = "Each line must be one whole sample, with no comment or extra comma."
                raise _not_json(error, line, remedy) from error


def _json(file: TextIO, columns: Collection[str]) -> Rows:
    """Read lists of samples, alone or under keys; columns; or samples that follow each other."""
    text = file.read()
    values = list(_values(text, 0))
    if len(values) == 1:
        whole = values[0][1]
        named = whole.items() if isinstance(whole, dict) else ()
        keys = [key for key, value in named if _is_list_of_samples(value)]
        openings = [r"\["] if _is_list_of_samples(whole) or whole == [] else []
        if named and whole.keys() & set(columns):
            return ((values[0][0], row) for row in _by_column(whole) or [whole])
        # Beside a list of records, such as each split's, a list of words is a note on them.
        keys = [key for key in keys if len(keys) == 1 or isinstance(whole[key][0], dict)]
        openings += [rf'"{re.escape(key)}"\s*:\s*\[' for key in keys]
        if starts := [found.end() for each in openings if (found := re.search(each, text))]:
            return (row for start in starts for row in _values(text, start))
    return iter(values)


def _by_column(table: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the samples of a table that is stored by column, as pandas' ``to_json`` does."""
    cells = [
        list(column.values()) if isinstance(column, dict) else column for column in table.values()
    ]
    if not all(isinstance(column, list) for column in cells) or len(set(map(len, cells))) > 1:
        return []
    if not any(column and isinstance(column[0], str | list) for column in cells):
        return []  # One sample's tokens or messages.
    return [dict(zip(table, row, strict=True)) for row in zip(*cells, strict=True)]


def _values(text: str, at: int) -> Rows:
    """Yield the JSON values from the offset ``at`` to the end of the text, or of their list."""
    decoder, line, counted, in_list = json.JSONDecoder(), 1, 0, at > 0
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if in_list and text[at] == "]":
            return
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            remedy = "Look there and just before for a missing or extra comma, quote or bracket."
            raise _not_json(error, getattr(error, "lineno", line), remedy) from error
        yield line, value


def _is_list_of_samples(value: Any) -> bool:
    has_items = isinstance(value, list) and bool(value) and isinstance(value[0], dict | list | str)
    return has_items and not _is_conversation(value)


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _not_json(error: Exception, line: int, remedy: str) -> FixkitError:
    cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno:,}"
    return FixkitError(f"Line {line:,} is not valid JSON: {cause}. {remedy}")


def _table(file: TextIO, columns: Collection[str]) -> Rows:
    """Read cells as text: a blank one is empty, and ``None`` and ``N/A`` are words."""
    start = list(itertools.islice(file, _HEADER_LINES))
    filled = [n for n, text in enumerate(start) if text.strip(" \t\n,;")]
    if not filled:
        return
    # A spreadsheet may have a title above the header.
    top = next((n for n in filled if set(_names(start[n])) & set(columns)), filled[0])
    delimiter = max(",;\t|", key=start[top].count)
    reader = csv.reader(
        itertools.chain(start[top:], file),
        delimiter=delimiter,
        skipinitialspace=f"{delimiter} " in start[top],
        strict=True,
    )
    line, limit = top + 1, csv.field_size_limit(_LONGEST_CELL)
    try:
        header = [name.strip() for name in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise FixkitError(f"Line {line:,} has the column {twice[0]!r} twice. Rename one.")
        line = top + reader.line_num + 1
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                raise FixkitError(
                    f"Line {line:,} has {len(cells):,} cells, but the header has {len(header):,}. "
                    f"Put a cell that holds {delimiter!r} in double quotes."
                )
            if "".join(cells).strip():
                pairs = itertools.zip_longest(header, cells, fillvalue="")
                yield line, {name: cell for name, cell in pairs if name}
            line = top + reader.line_num + 1
    except csv.Error as error:
        raise FixkitError(
            f"The row on line {line:,} is not valid CSV: {error}. Close its quotes, and write a "
            'quote inside a cell as "".'
        ) from error
    finally:
        csv.field_size_limit(limit)


def _names(line: str) -> list[str]:
    return [name.strip(' \n"').lower() for name in re.split(r"[,;\t|]", line)]
