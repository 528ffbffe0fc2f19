"""`fixkit run composer`, and what importing the plugin costs."""

import re
import sys

import pytest

from fixkit.testing import samples
from tests.composer_plugin import scenarios, unchanged_script
from tests.composer_plugin.driver import wrap
from tests.processes import FIXKIT, free_port, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "fixkit.yaml").write_text("loss: {chunk_tokens: 16}")
    composer = [sys.executable, "-m", "composer", "--nproc", 2, "--master_addr", "127.0.0.1"]
    command = [*composer, "--master_port", free_port(), unchanged_script.__file__]
    return folder, run(*FIXKIT, "run", *command, cwd=folder, check=False)


def test_the_command_ends_well_and_reports(launched):
    _, result = launched
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "fixkit report" in result.stderr
    assert not re.search("^fixkit: ", result.stderr, re.MULTILINE)  # The launcher has no complaint.


@pytest.mark.parametrize("name", unchanged_script.SCENARIOS)
def test_an_unchanged_script(launched, name):
    scenarios.outcome(launched[0], name)


def test_without_it_added_tokens_fail_before_any_event():
    tokenizer = samples.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<user>"]})
    with pytest.raises(ValueError, match="greater than the number of tokens in the model"):
        wrap(samples.llama(), tokenizer)


def test_importing_the_plugin_imports_no_framework():
    code = "import sys, fixkit_composer.plugin; print({'composer', 'torch'} & sys.modules.keys())"
    assert run(sys.executable, "-c", code).stdout.strip() == "set()"
