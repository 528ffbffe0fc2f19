"""Splits and counts the batches that Composer's defaults refuse or misread.

Composer takes every list for one item a sample. But torch's default collate turns a sample's list
of T entries into T tensors ``[B, ...]``, and ``fixkit.Collator`` gives lengths in such a list too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from composer import DataSpec
from torch import Tensor
from torch.utils.data import default_collate

from fixkit import Collator, Finding, Report
from fixkit.adapting import without_guard
from fixkit_composer import seams

Path = tuple[Any, ...]

_SPLIT = Finding(
    "collate",
    "fixed",
    "Composer finds the rows of a batch only in tensors and in lists of samples.",
    "These batches hold more, so fixkit counts them and splits them by row.",
    "collate",
)


@dataclass
class _Layout:
    """Where the rows of one batch are.

    Attributes:
        rows: How many there are.
        columns: The paths of the tensors and lists that have one item a row.
        countable: Whether Composer's default finds that number of rows.
        splittable: Whether its default splits the batch by row.
        doubtful: The lists that can be read both ways.
    """

    rows: int
    columns: set[Path] = field(default_factory=set)
    countable: bool = True
    splittable: bool = True
    doubtful: list[Path] = field(default_factory=list)


def teach_to_split(spec: DataSpec, report: Report) -> None:
    """Extend the spec's defaults. A function that the user gave it stays."""
    if isinstance(earlier := getattr(spec.split_batch, "__self__", None), _Splitter):
        earlier.report = report
        return
    splitter = _Splitter(spec, report)
    if spec.split_batch is seams.default_split():
        spec.split_batch = splitter.split
    if seams.counts_samples_by_default(spec):
        spec.get_num_samples_in_batch = splitter.count
    seams.extend_token_count(spec, _tokens_in_entries)


class _Splitter:
    def __init__(self, spec: DataSpec, report: Report) -> None:
        self.report = report
        self._count_by_default = spec.get_num_samples_in_batch
        self._split_by_default = spec.split_batch
        self._has_differed = False
        collator = without_guard(getattr(spec.dataloader, "collate_fn", None))
        self._stacks_all = collator is default_collate or isinstance(collator, Collator)
        self._transposes = collator is default_collate
        self._holds_entries: dict[Path, bool] = {}

    def count(self, batch: Any) -> Any:
        layout = self._read(batch)
        if layout is None or layout.countable:
            return self._count_by_default(batch)
        self._report_unless(layout.rows, lambda: self._count_by_default(batch))
        return layout.rows

    def split(self, batch: Any, size: int | float) -> Any:
        layout = self._read(batch)
        if layout is None or not isinstance(size, int):
            return self._split_by_default(batch, size)
        for path in layout.doubtful if size < layout.rows else ():
            name = ".".join(map(str, path))
            seen = f"The list {name} could hold one item a sample, or entries that span the batch."
            done = (
                "It was split as one item a sample. If that is wrong, give a DataSpec split_batch."
            )
            self.report.add(Finding("collate", "warning", seen, done, "collate"))
        if layout.splittable:
            return self._split_by_default(batch, size)
        starts = range(0, layout.rows, size)
        parts = [_cut(batch, (), layout.columns, slice(at, at + size)) for at in starts]
        self._report_unless(parts, lambda: self._split_by_default(batch, size))
        return parts

    def _report_unless(self, ours: Any, by_default: Callable[[], Any]) -> None:
        """Report a fix, unless this Composer has so far always come to our result by itself."""
        if not self._has_differed:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    self._has_differed = not _same(ours, by_default())
                except Exception:
                    self._has_differed = True
        if self._has_differed:
            self.report.add(_SPLIT)

    def _read(self, batch: Any) -> _Layout | None:
        """Return the layout, or None if the batch has no one number of rows."""
        if not isinstance(batch, Mapping) and not (_is_list(batch) and any(map(_nests, batch))):
            return None
        fields = [found for key, value in _members(batch) for found in _fields(value, (key,))]
        sizes = [len(value) for _, value in fields if isinstance(value, Tensor) and value.ndim]
        if not sizes and self._stacks_all:
            sizes = [
                len(tensor) for _, value in fields for tensor in _tensors(value) if tensor.ndim
            ]
        sizes = sizes or [len(value) for _, value in fields if _is_list(value)]
        if not sizes:
            return None
        layout = _Layout(sizes[0])
        if not all(self._place(value, path, layout) for path, value in fields):
            return None
        flat = all(len(path) == 1 for path, _ in fields)
        layout.countable &= flat
        if not isinstance(batch, Mapping):
            layout.splittable &= flat and all(_nests(value) for _, value in fields)
        return layout

    def _place(self, value: Any, path: Path, layout: _Layout) -> bool:
        """Note the columns in ``value``, and return whether it fits the number of rows."""
        if isinstance(value, Mapping) or (_is_list(value) and self._entries(value, path, layout)):
            layout.countable = layout.splittable = False
            return all(self._place(item, (*path, key), layout) for key, item in _members(value))
        if value is None or isinstance(value, str | int | float):
            layout.countable = False
            layout.splittable &= value is not None
            return True
        layout.columns.add(path)
        layout.countable &= isinstance(value, Tensor | list)
        layout.splittable &= _nests(value)
        has_rows = _is_list(value) or getattr(value, "ndim", 0) > 0
        return has_rows and len(value) == layout.rows

    def _entries(self, items: Any, path: Path, layout: _Layout) -> bool:
        """Whether a list's items each span the batch, as opposed to being one a sample."""
        if self._stacks_all:
            return not items or any(map(_nests if self._transposes else _is_tensor, items))
        spans = all(_spans(item, layout.rows) for item in items)
        if spans and [getattr(item, "ndim", 0) for item in items[:2]] == [1, 2]:
            return True  # The lengths of a Collator that is called by another collator.
        if spans and len(items) == layout.rows:  # Both readings fit; an earlier batch may tell.
            if path not in self._holds_entries and layout.rows > 1:
                layout.doubtful.append(path)
            return self._holds_entries.get(path, False)
        self._holds_entries[path] = spans
        return spans


def _cut(value: Any, path: Path, columns: set[Path], rows: slice) -> Any:
    if path in columns:
        return value[rows]
    if isinstance(value, Mapping):
        return {key: _cut(item, (*path, key), columns, rows) for key, item in value.items()}
    if not _is_list(value):
        return value
    items = [_cut(item, (*path, key), columns, rows) for key, item in enumerate(value)]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        return isinstance(other, Tensor) and one.equal(other)
    if not (_nests(one) and _nests(other)):
        return bool(one == other)
    ours, theirs = dict(_members(one)), dict(_members(other))
    return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in ours)


def _tokens_in_entries(batch: Any) -> int | None:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    return sum(tensor.numel() for tensor in _tensors(ids)) if _is_list(ids) else None


def _fields(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    else:
        yield path, value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif _nests(value):
        for _, item in _members(value):
            yield from _tensors(item)


def _spans(value: Any, rows: int) -> bool:
    """Whether ``value`` could be one entry of every sample."""
    if isinstance(value, Tensor):
        return value.ndim > 0 and len(value) == rows
    if _is_list(value) and not any(map(_nests, value)):
        return len(value) == rows and all(isinstance(item, str) for item in value)
    return _nests(value) and all(_spans(item, rows) for _, item in _members(value))


def _members(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, Mapping) else enumerate(value))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _nests(value: Any) -> bool:
    return isinstance(value, Tensor | Mapping | list | tuple)
