import gc
import os
from unittest import mock

import pytest

from tests.tutorial import tutorial, tutorial_site  # noqa: F401

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["FIXKIT_RAISE_FAULTS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(autouse=True)
def _no_ambient_config(tmp_path, monkeypatch):
    """Each test starts in an empty folder, out of reach of any fixkit config."""
    for name in ("FIXKIT_CONFIG", "FIXKIT_MODE", "FIXKIT_STRICT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # Launchers leave ranks and ports there.
        yield


@pytest.fixture(autouse=True, scope="module")
def _cheap_garbage_collection():
    """Trainers call gc.collect, which would walk all that the frameworks have imported."""
    gc.collect()
    gc.freeze()
