from types import SimpleNamespace

import pytest

from fixkit.commands.selftest import devices, heads, timing


@pytest.fixture(autouse=True)
def _smallest_size(monkeypatch):
    monkeypatch.setattr(heads, "_DIVISORS", (64,))
    monkeypatch.setattr(timing, "_ROUNDS", (1, 1))
    monkeypatch.setattr(devices, "gc", SimpleNamespace(collect=lambda: None))  # Most of the time.
