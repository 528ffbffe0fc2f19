import os
import sys

import pytest

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    """Accelerate keeps a run's precision in shared state."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
