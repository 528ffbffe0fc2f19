import pytest

from tests.processes import run, two_ranks


@pytest.mark.slow
def test_two_ranks():
    run(*two_ranks(), "-m", "tests.torch_plugin.two_ranks")
