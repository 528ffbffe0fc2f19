"""Counts and splits the nested batches that Composer's ``DataSpec`` refuses or misreads.

Composer assumes that every list has one item for each sample. But torch's default collate
transposes a sample's list of T items into T tensors ``[B, ...]``, and ``fixkit.Collator`` returns
its lengths in such a list too. Both are called transposed lists here.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from composer import DataSpec
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from fixkit import Collator, Finding, Report
from fixkit.adapting import Wrapped, safety_net, without_guard
from fixkit_composer import private_api

KeyPath = tuple[Any, ...]

_RESCUED = Finding(
    "collate",
    "fixed",
    "Composer can count and split only tensors and lists with one item for each sample.",
    "These batches are nested, so fixkit counts their samples and splits them.",
    "collate",
    topic="nested batches",
    effect="rescued",
)
_CHANGED = dataclasses.replace(
    _RESCUED,
    seen="Composer would count or split these nested batches by something other than samples.",
    effect="changed_result",
)
_DOUBT = "Nothing was changed. If that is wrong, give the DataSpec a `split_batch` and a count."


@dataclass
class _Layout:
    """Where the batch dimension is in each part of one batch.

    Attributes:
        batch_size: The number of samples.
        per_sample: The paths of the tensors and lists that have one item for each sample.
        default_counts: Whether Composer's default finds this batch size.
        default_splits: Whether its default splits the batch by sample.
        ambiguous: The lists that could be either per sample or transposed.
    """

    batch_size: int
    per_sample: set[KeyPath] = field(default_factory=set)
    default_counts: bool = True
    default_splits: bool = True
    ambiguous: list[KeyPath] = field(default_factory=list)


def extend_data_spec(spec: DataSpec, report: Report) -> None:
    """Extend the spec's default functions. A function that the user gave it stays."""
    split = (
        spec.split_batch.__wrapped__ if isinstance(spec.split_batch, Wrapped) else spec.split_batch
    )
    if isinstance(earlier := getattr(split, "__self__", None), _Splitter):
        earlier.report = report
        return
    splitter = _Splitter(spec, report)
    if spec.split_batch is private_api.default_split():
        spec.split_batch = splitter.split
    if private_api.counts_samples_by_default(spec):
        spec.get_num_samples_in_batch = splitter.count
    private_api.extend_token_count(spec, splitter.count_tokens)


class _Splitter:
    def __init__(self, spec: DataSpec, report: Report) -> None:
        self.report = report
        self._default_count = spec.get_num_samples_in_batch
        self._default_split = spec.split_batch
        self._change: Finding | None = None
        collator = without_guard(getattr(spec.dataloader, "collate_fn", None))
        self._is_default_collate = collator is default_collate
        self._stacks_every_tensor = self._is_default_collate or isinstance(collator, Collator)
        self._was_transposed: dict[KeyPath, bool] = {}

    def count(self, batch: Any) -> Any:
        layout = self._safe_layout(batch)
        if layout is None or layout.default_counts:
            return self._default_count(batch)
        return self._choose(layout.batch_size, lambda: self._default_count(batch))

    def count_tokens(self, default: Callable[[Any], Any], batch: Any) -> Any:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not _is_list(ids) or not (count := sum(tensor.numel() for tensor in _tensors(ids))):
            return default(batch)
        return self._choose(count, lambda: default(batch))

    def split(self, batch: Any, size: int | float) -> Any:
        layout = self._safe_layout(batch)
        if layout is None or not isinstance(size, int):
            return self._default_split(batch, size)
        if size < layout.batch_size:
            self.report.add(*map(_ambiguous_list, layout.ambiguous))
        if layout.default_splits:
            return self._default_split(batch, size)
        starts = range(0, layout.batch_size, size)
        parts = [_slice(batch, (), layout.per_sample, slice(at, at + size)) for at in starts]
        return self._choose(parts, lambda: self._default_split(batch, size))

    def _choose(self, ours: Any, default: Callable[[], Any]) -> Any:
        """Return Composer's result, unless it has raised or differed and the mode allows ours."""
        finding = self._change
        if finding is None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    finding = None if _equal(ours, default()) else _CHANGED
                except Exception:
                    finding = _RESCUED
            if finding is None:
                return default()
        # Where only the lists' lengths say so, the user's collator may mean something else.
        doubt = "" if self._stacks_every_tensor or finding is _RESCUED else _DOUBT
        decided = self.report.policy.decide(finding, "count and split them by sample")
        if doubt and decided is finding:
            decided = dataclasses.replace(finding, status="warning", done=doubt, effect="none")
        self.report.add(decided)
        self._change = finding if decided is finding else None
        return ours if decided is finding else default()

    def _safe_layout(self, batch: Any) -> _Layout | None:
        with safety_net(self.report.add, "collate", "the check of nested batches"):
            return self._layout(batch)
        return None

    def _layout(self, batch: Any) -> _Layout | None:
        """Return None if the parts of the batch do not agree on a batch size."""
        is_dict = isinstance(batch, Mapping)
        if not is_dict and not (_is_list(batch) and any(map(_is_container, batch))):
            return None
        fields = [found for key, value in _items(batch) for found in _fields(value, (key,))]
        sizes = [len(value) for _, value in fields if isinstance(value, Tensor) and value.ndim]
        if not sizes and self._stacks_every_tensor:
            sizes = [len(tensor) for tensor in _tensors(batch) if tensor.ndim]
        sizes = sizes or [len(value) for _, value in fields if _is_list(value)]
        if not sizes:
            return None
        layout = _Layout(sizes[0])
        if not all(self._add_field(value, path, layout) for path, value in fields):
            return None
        flat = all(len(path) == 1 for path, _ in fields)
        layout.default_counts &= flat
        if not is_dict:
            layout.default_splits &= flat and all(_is_container(value) for _, value in fields)
        return layout

    def _add_field(self, value: Any, path: KeyPath, layout: _Layout) -> bool:
        """Add ``value`` to the layout, and return whether it agrees with the batch size."""
        is_transposed = _is_list(value) and self._is_transposed(value, path, layout)
        if is_transposed or isinstance(value, Mapping):
            layout.default_counts = layout.default_splits = False
            return all(self._add_field(item, (*path, key), layout) for key, item in _items(value))
        if value is None or isinstance(value, str | int | float):
            layout.default_counts = False
            layout.default_splits &= value is not None
            return True
        layout.per_sample.add(path)
        layout.default_counts &= isinstance(value, Tensor | list)
        layout.default_splits &= _is_container(value)
        has_length = _is_list(value) or getattr(value, "ndim", 0) > 0
        return has_length and len(value) == layout.batch_size

    def _is_transposed(self, items: Any, path: KeyPath, layout: _Layout) -> bool:
        """Whether each item of a list holds the whole batch, and not one sample."""
        if self._is_default_collate:
            return not items or any(map(_is_container, items))
        if self._stacks_every_tensor:
            return not items or any(isinstance(item, Tensor) for item in items)
        batched = all(_is_batched(item, layout.batch_size) for item in items)
        if batched and [getattr(item, "ndim", 0) for item in items[:2]] == [1, 2]:
            return True  # The lengths of a Collator that is called by another collator.
        if batched and len(items) == layout.batch_size:  # Both fit; an earlier batch may tell.
            if path not in self._was_transposed and layout.batch_size > 1:
                layout.ambiguous.append(path)
            return self._was_transposed.get(path, False)
        self._was_transposed[path] = batched
        return batched


def _ambiguous_list(path: KeyPath) -> Finding:
    name = ".".join(map(str, path))
    seen = f"Each item of the list {name} could be one sample, or could hold the whole batch."
    done = "It was split as one item for each sample. If that is wrong, set DataSpec.split_batch."
    return Finding("collate", "warning", seen, done, "collate", topic=f"ambiguous list {name}")


def _slice(value: Any, path: KeyPath, per_sample: set[KeyPath], samples: slice) -> Any:
    """Return a microbatch. ``tree_map`` would enter per-sample lists, but no ``BatchEncoding``."""
    if path in per_sample:
        return value[samples]
    if not (isinstance(value, Mapping) or _is_list(value)):
        return value
    parts = {key: _slice(item, (*path, key), per_sample, samples) for key, item in _items(value)}
    if isinstance(value, Mapping):
        return parts
    return getattr(value, "_make", type(value))(list(parts.values()))  # A named tuple has _make.


def _equal(one: Any, other: Any) -> bool:
    """Compare the contents, whatever the types of the containers."""
    if isinstance(one, Tensor):
        return isinstance(other, Tensor) and one.equal(other)
    if not (_is_container(one) and _is_container(other)):
        return bool(one == other)
    ours, theirs = dict(_items(one)), dict(_items(other))
    return ours.keys() == theirs.keys() and all(_equal(ours[key], theirs[key]) for key in ours)


def _fields(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the values of nested mappings with their paths. Lists are left whole."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    else:
        yield path, value


def _tensors(value: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif _is_container(leaf):  # One that pytree does not know, such as a BatchEncoding.
            yield from _tensors(dict(_items(leaf)))


def _is_batched(value: Any, batch_size: int) -> bool:
    """Whether ``value`` could be one item of every sample, collated."""
    if isinstance(value, Tensor):
        return value.ndim > 0 and len(value) == batch_size
    if _is_list(value) and not any(map(_is_container, value)):
        return len(value) == batch_size and all(isinstance(item, str) for item in value)
    return _is_container(value) and all(_is_batched(item, batch_size) for _, item in _items(value))


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, Mapping) else enumerate(value))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_container(value: Any) -> bool:
    return isinstance(value, Tensor | Mapping | list | tuple)
