"""Lets the fixes change a model that DDP has wrapped already, before its first training step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import distributed


@contextlib.contextmanager
def unwrapped(ddp: Any) -> Iterator[bool]:
    """Take DDP's reducer away for the block, and make a new one if a dtype changes.

    The old one would stop averaging those gradients. It yields False, and does nothing, for a
    wrapper with settings that a new reducer would lose.
    """
    has_own_setup = ddp._get_ddp_logging_data().get("comm_hook") or ddp._delay_all_reduce_params
    if has_own_setup or ddp.process_group is not distributed.group.WORLD:
        yield False
        return
    dtypes = [parameter.dtype for parameter in ddp.parameters()]
    state, reducer = ddp.__getstate__(), vars(ddp).pop("reducer")
    try:
        yield True
    finally:
        ddp.reducer = reducer
        if dtypes != [parameter.dtype for parameter in ddp.parameters()]:
            ddp.__setstate__(state)  # As unpickling does. It sends nothing.


def rank() -> int:
    """Return this process's global rank."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if is_distributed else 0


def broadcast_parameters(ddp: Any) -> None:
    """Give every rank the first one's values, as DDP's constructor did."""
    source = distributed.get_global_rank(ddp.process_group, 0)
    for name, parameter in ddp.module.named_parameters():
        if name not in ddp.parameters_to_ignore:
            distributed.broadcast(parameter.detach(), source, ddp.process_group)
