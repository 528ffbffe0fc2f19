"""Saves and restores the random number generators of Python, numpy and torch."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch


class RngState:
    """The generators' states at one moment: the CPU's, and those of the accelerators named."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._numpy = sys.modules.get("numpy.random")  # Not imported: nobody has drawn from it.
        self._python_state = random.getstate()
        self._numpy_state = self._numpy.get_state() if self._numpy else None
        self._cpu_state = torch.get_rng_state()
        self._device_states = {
            device: getattr(torch, device.type).get_rng_state(device)
            for device in set(devices)
            if hasattr(getattr(torch, device.type, None), "get_rng_state")
        }

    def restore(self) -> None:
        """Put every generator back."""
        random.setstate(self._python_state)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)
        torch.set_rng_state(self._cpu_state)
        for device, state in self._device_states.items():
            getattr(torch, device.type).set_rng_state(state, device)


@contextlib.contextmanager
def preserve_rng_state(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Let the block draw random numbers, and then go on as if it had drawn none."""
    state = RngState(devices)
    try:
        yield
    finally:
        state.restore()
