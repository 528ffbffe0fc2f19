import os

import accelerate
import pytest
from accelerate.state import AcceleratorState, GradientState

from fixkit_hf.accelerator import patch_class


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps a run's precision in shared state and in the environment."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.fixture
def accelerator(tmp_path):
    """An Accelerator whose class is patched as fixkit run patches it."""

    class Patched(accelerate.Accelerator):
        pass

    patch_class(Patched)
    (tmp_path / "fixkit.yaml").write_text("report: false")
    return Patched(cpu=True)
