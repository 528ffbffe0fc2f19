"""Lets every rank draw the same initial values."""

import contextlib
from collections.abc import Iterator

import torch

from fixkit.common.distributed import Groups, all_gather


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
    state = next(iter(all_gather(groups, bytes(torch.get_rng_state().tolist())).values()))
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")
