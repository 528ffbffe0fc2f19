"""The simulated accelerator changes torch for good, so these tests need a process of their own."""

from pathlib import Path

import pytest

HERE = Path(__file__).parent


def pytest_ignore_collect(config):
    paths = (config.invocation_params.dir / arg.partition("::")[0] for arg in config.args)
    return None if all(path.resolve().is_relative_to(HERE.resolve()) for path in paths) else True


@pytest.fixture(autouse=True, scope="session")
def _simulator():
    from tests.device import simulator

    simulator.install()
