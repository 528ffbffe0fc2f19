"""Collectives over a list of process groups. With no groups, nothing is sent and nobody waits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from fixkit.errors import FixkitError

Groups = Sequence[Any]
T = TypeVar("T")


def world_groups() -> Groups:
    """Return the group of all ranks, if there is more than one."""
    return (
        [distributed.group.WORLD] if is_initialized() and distributed.get_world_size() > 1 else []
    )


def get_rank() -> int:
    """Return this process's global rank."""
    return distributed.get_rank() if is_initialized() else 0


def all_gather(groups: Groups, value: T) -> dict[int, T]:
    """Return the value of each rank, in the order of the ranks."""
    known = {get_rank(): value}
    for group in groups:
        heard: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(heard, known, group)
        known = {rank: value for part in heard for rank, value in part.items()}
    return dict(sorted(known.items()))


def union(groups: Groups, names: Sequence[str]) -> list[str]:
    """Return the names that any rank has."""
    return list(dict.fromkeys(name for some in all_gather(groups, names).values() for name in some))


@contextlib.contextmanager
def raise_on_all_ranks(groups: Groups) -> Iterator[None]:
    """Fail on every rank if the block fails on one. The block must not talk to other ranks."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, FixkitError) else f"{type(error).__name__}: "
        all_gather(groups, f"{kind}{error}")
        raise
    for rank, cause in all_gather(groups, "").items():
        if cause:
            raise FixkitError(f"Rank {rank} stopped: {cause}")


def collective_device(near: torch.device | None = None) -> torch.device:
    """Return a device from which the group of all ranks can send a tensor.

    Args:
        near: Where this rank trains. In a script that never calls ``set_device``, the current
            device is the first GPU on every rank, which NCCL refuses.
    """
    kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    bound: torch.device | None = getattr(distributed.group.WORLD, "bound_device_id", None)
    known = (device for device in (bound, near) if device is not None and device.type in kinds)
    return next(known, torch.device(kinds[0]))


def is_initialized() -> bool:
    """Whether there is a process group."""
    return distributed.is_available() and distributed.is_initialized()
