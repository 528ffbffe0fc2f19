"""Saves and restores the random number generators of Python, numpy and torch."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch


class RngState:
    """The generators' states at one moment: the CPU's, and those of the accelerators named."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self._numpy = sys.modules.get("numpy.random")  # Not imported: nobody has drawn from it.
        self._python_state = random.getstate()
        self._numpy_state = self._numpy.get_state() if self._numpy else None
        self._cpu_state = torch.get_rng_state()
        self._device_states = {
            device: _backend(device).get_rng_state(*_naming(device))
            for device in set(devices)
            if hasattr(_backend(device), "get_rng_state")
        }

    def torch_has_drawn(self) -> bool:
        """Whether any of torch's generators has moved on since."""
        now = RngState(self._device_states)
        pairs = [
            (state, now._device_states[device]) for device, state in self._device_states.items()
        ]
        return not all(torch.equal(*pair) for pair in [(self._cpu_state, now._cpu_state), *pairs])

    def restore(self) -> None:
        """Put every generator back."""
        random.setstate(self._python_state)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)
        torch.set_rng_state(self._cpu_state)
        for device, state in self._device_states.items():
            _backend(device).set_rng_state(state, *_naming(device))


@contextlib.contextmanager
def preserve_rng_state(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Let the block draw random numbers, and then go on as if it had drawn none."""
    state = RngState(devices)
    try:
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def seeded(seed: int, devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """As ``preserve_rng_state``, with numbers that depend on ``seed`` and not on a GPU's index."""
    accelerators = sorted({device for device in devices if device.type != "cpu"}, key=str)
    first = seed * (len(accelerators) + 1)
    with preserve_rng_state(accelerators):
        torch.default_generator.manual_seed(first)
        for number, device in enumerate(accelerators, first + 1):
            backend = _backend(device)
            if hasattr(backend, "default_generators"):
                backend.default_generators[device.index].manual_seed(number)
            elif hasattr(backend, "manual_seed"):  # MPS
                backend.manual_seed(number)
        yield


def _backend(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def _naming(device: torch.device) -> tuple[torch.device, ...]:
    """MPS has one device, and in torch 2.3 its functions take none."""
    return () if device.type == "mps" else (device,)
