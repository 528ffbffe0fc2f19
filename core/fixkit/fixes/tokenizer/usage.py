"""Finds token ids in the data sets that can be read without any effect on the run."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fixkit.common.datasets import is_stored, is_table

_CHUNK = 1024


class TokenData:
    """The columns of token ids in a run's data sets.

    Args:
        sources: Data sets, or loaders that hold them. Streams, and data sets whose samples the
            user's code makes, are not read.
    """

    def __init__(self, sources: Sequence[Any]) -> None:
        given = [each.dataset if isinstance(each, DataLoader) else each for each in sources]
        self._stored: list[Any] = [data for data in given if is_stored(data)]
        self._all_stored = bool(given) and len(self._stored) == len(given)

    @property
    def is_known(self) -> bool:
        """Whether all of the data is stored as ``input_ids``."""
        firsts = (next(_column(data, "input_ids"), None) for data in self._stored)
        return self._all_stored and all(first is not None for first in firsts)

    def padding(self) -> set[int]:
        """Return the ids that ``attention_mask`` hides in the first samples."""
        found: set[int] = set()
        for data in self._stored:
            ids, mask = (next(_column(data, n), None) for n in ("input_ids", "attention_mask"))
            if ids is not None and mask is not None and ids.shape == mask.shape:
                found.update(np.unique(ids[mask == 0]).tolist())
        return found

    def lacks(self, numbers: Collection[int], chunks: int) -> bool:
        """Whether all ``input_ids`` fit in that many chunks, and have none of ``numbers``."""
        is_small = all(len(data) <= chunks * _CHUNK for data in self._stored)
        return is_small and self.is_known and not self.find(numbers, ["input_ids"], chunks)

    def find(self, numbers: Collection[int], columns: Sequence[str], chunks: int = 1) -> set[int]:
        """Return those of ``numbers`` that are in the first chunk of samples that has any.

        ``chunks`` limits how many chunks of each column are read.
        """
        wanted = np.array(sorted(numbers), dtype=np.int64)
        for data, name in itertools.product(self._stored if numbers else (), columns):
            for ids in itertools.islice(_column(data, name), chunks):
                if found := set(ids[np.isin(ids, wanted)].tolist()):
                    return found
        return set()


def _column(data: Any, name: str) -> Iterator[Any]:
    """Yield the whole numbers in a column, as a flat array for each chunk of samples."""
    if is_table(data):
        if name not in data.column_names:
            return
        data = data.with_format("numpy", columns=[name])
    elif not (len(data) and isinstance(data[0], Mapping) and name in data[0]):
        return
    for start in range(0, len(data), _CHUNK):
        places = range(start, min(start + _CHUNK, len(data)))
        if is_table(data):
            values = data[start : places.stop][name]
        else:
            values = [data[at].get(name) for at in places if isinstance(data[at], Mapping)]
        if arrays := [array for value in values if (array := _flat(value)) is not None]:
            yield np.concatenate(arrays)


def _flat(value: Any) -> Any:
    """Return a sequence of whole numbers as an array. A class label, or anything else, is None."""
    try:
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array.reshape(-1) if array.ndim and array.dtype.kind in "iu" else None
