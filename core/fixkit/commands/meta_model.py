"""Builds a model on the meta device, through the plugins, for ``plan`` and ``doctor``."""

from __future__ import annotations

import contextlib
import gc
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pluggy

from fixkit.errors import FixkitError

if TYPE_CHECKING:
    import torch
    from torch import nn


def build_model(
    plugins: pluggy.PluginManager,
    source: str,
    dtype: torch.dtype | None = None,
    lora_rank: int | None = None,
    checkpointing: bool = False,
) -> nn.Module:
    """Return the model of ``source`` on the meta device."""
    with quietly():
        model: nn.Module | None = plugins.hook.fixkit_build_model(
            source=source, dtype=dtype, lora_rank=lora_rank, checkpointing=checkpointing
        )
    if model is None:
        raise FixkitError(
            f"Nothing that is installed can build {source}. Run `pip install transformers`."
        )
    return model


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the warnings and logs of libraries, which are about a run that is not real.

    The garbage collector is paused too. It would take a third of the time of the imports, and
    would free traced tensors at unpredictable moments.
    """
    level, collecting = logging.root.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
        if collecting:
            gc.enable()
