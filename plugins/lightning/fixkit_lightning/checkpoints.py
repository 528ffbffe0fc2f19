"""Keeps fixkit out of saved hyperparameters, which can hold a data loader or the callback."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch.utils.data import DataLoader

from fixkit.adapting import Method, Wrapped, without_guard
from fixkit_lightning.choice import Requester

_KEYS = ("hyper_parameters", "datamodule_hyper_parameters")


def keep_clean(strategy: Any, on_save: Method) -> None:
    """Filter every checkpoint of this strategy, those saved after the run too, and pass it on."""
    Wrapped(strategy, "save_checkpoint", functools.partial(_save, on_save))


def _save(
    on_save: Method, save: Method, /, checkpoint: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    checkpoint.update({key: _cleaned(checkpoint[key]) for key in _KEYS if key in checkpoint})
    on_save(checkpoint)
    return save(checkpoint, *args, **kwargs)


def _cleaned(value: Any) -> Any:
    if type(value) is dict:
        return {key: _cleaned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cleaned(item) for item in value if not isinstance(item, Requester))
    if (
        isinstance(value, DataLoader)
        and (own := without_guard(value.collate_fn)) is not value.collate_fn
    ):
        value = copy.copy(value)
        value.collate_fn = own
    return None if isinstance(value, Requester) else value
