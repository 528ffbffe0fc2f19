import pytest
import torch
from torch import nn

from fixkit.fixes.init.plugin import fixkit_watch_imports
from tests.core.init.models import Tiny


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return Tiny()


@pytest.fixture
def config(reference):
    torch.save(reference.state_dict(), "base.pt")
    return {"init": {"weights": "base.pt"}}


@pytest.fixture
def launch(monkeypatch):
    """Call it to patch torch as `fixkit run` does, until the test ends."""
    for name in ("load_state_dict", "to_empty"):
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    monkeypatch.setattr("fixkit.Session._newest_report", None)
    monkeypatch.setattr("fixkit.fixes.init.unmatched._FirstUse.notify", None)
    return lambda: fixkit_watch_imports()["torch"](torch)
