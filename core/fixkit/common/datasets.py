"""Tells the data sets that can be read without any effect on the run."""

from typing import Any

from torch.utils.data import Subset


def is_stored(data: Any) -> bool:
    """Whether ``data`` is a list or a table, so that reading it runs no code of the user's."""
    if type(data) is Subset:
        return is_stored(data.dataset)
    return bool(data.format["type"] != "custom") if is_table(data) else type(data) in (list, tuple)


def is_table(data: Any) -> bool:
    """Whether ``data`` is a ``datasets.Dataset``."""
    return (type(data).__module__, type(data).__name__) == ("datasets.arrow_dataset", "Dataset")
