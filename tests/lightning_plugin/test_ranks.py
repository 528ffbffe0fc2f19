"""Two real ranks, in one launch. The checks are in ``ranks.py``."""

import json

import pytest

from tests import processes
from tests.lightning_plugin import ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [*processes.two_ranks(), "-m", ranks.__name__]
    result = processes.run(*command, cwd=folder, check=False)
    return result, [json.loads(file.read_text()) for file in folder.glob("rank?.json")]


@pytest.mark.parametrize("name", ranks.CHECKS)
def test_on_two_ranks(name, launch):
    result, outcomes = launch
    errors = [outcome.get(name, result.stderr[-6000:]) for outcome in outcomes]
    assert errors == ["", ""], "\n".join(errors) or result.stderr[-6000:]


def test_an_error_on_one_rank_ends_both(launch):
    result, _ = launch
    assert result.returncode != 0
    assert "ValueError: Only one rank has this error." in result.stderr
    assert "Timed out" not in result.stderr
