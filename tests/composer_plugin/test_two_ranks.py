"""DDP, FSDP2 and FSDP1 on two gloo ranks. two_ranks.py has the scenarios, and names their shims."""

import pytest

from tests.composer_plugin import scenarios, two_ranks
from tests.processes import run
from tests.processes import two_ranks as launcher

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = run(*launcher(), two_ranks.__file__, cwd=folder, env={"NODE_RANK": "0"}, check=False)
    assert (folder / "rank0.json").exists(), result.stderr[-6000:]
    return folder


@pytest.mark.parametrize("name", two_ranks.SCENARIOS)
def test_on_two_ranks(folder, name):
    scenarios.outcome(folder, name)
