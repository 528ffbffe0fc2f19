"""What ranks tell each other during a load. With no groups, nothing is sent and nobody waits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from fixkit.errors import FixkitError

Groups = Sequence[Any]
T = TypeVar("T")


def world() -> Groups:
    """Return the group of all ranks, if there is more than one."""
    return [distributed.group.WORLD] if _is_up() and distributed.get_world_size() > 1 else []


def own() -> int:
    """Return this process's global rank."""
    return distributed.get_rank() if _is_up() else 0


def gather(groups: Groups, value: T) -> dict[int, T]:
    """Return the value of each rank, in the order of the ranks."""
    known = {own(): value}
    for group in groups:
        heard: list[Any] = [None] * distributed.get_world_size(group)
        distributed.all_gather_object(heard, known, group)
        known = {rank: value for part in heard for rank, value in part.items()}
    return dict(sorted(known.items()))


def union(groups: Groups, names: Sequence[str]) -> list[str]:
    """Return the names that any rank has."""
    return list(dict.fromkeys(name for some in gather(groups, names).values() for name in some))


@contextlib.contextmanager
def together(groups: Groups) -> Iterator[None]:
    """Fail on every rank if the block fails on one. The block must not talk to other ranks."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, FixkitError) else f"{type(error).__name__}: "
        gather(groups, f"{kind}{error}")
        raise
    for rank, cause in gather(groups, "").items():
        if cause:
            raise FixkitError(f"Rank {rank} stopped: {cause}")


@contextlib.contextmanager
def same_random_numbers(state: torch.Tensor | None) -> Iterator[None]:
    """Draw from ``state``, as ``random_state`` gave it, and then go on as before."""
    with torch.random.fork_rng(devices=[], enabled=state is not None):
        if state is not None:
            torch.set_rng_state(state)
        yield


def random_state(groups: Groups) -> torch.Tensor | None:
    """Return the state of the first rank's CPU generator, so that replicas start equal."""
    if not groups:
        return None
    state = next(iter(gather(groups, bytes(torch.get_rng_state().tolist())).values()))
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def carrier() -> torch.device:
    """Return a device from which the group of all ranks can send a tensor."""
    kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
    return torch.device("cpu" if "cpu" in kinds else kinds[0])


def _is_up() -> bool:
    return distributed.is_available() and distributed.is_initialized()
