"""Builds the tutorial's package and installs it, for the tests that ask for it and no others."""

import sys
import zipfile

import pytest

from tests.processes import ROOT, run


@pytest.fixture(scope="session")
def tutorial_site(tmp_path_factory):
    """A folder that holds the package as an installer leaves it, with its entry points."""
    folder = tmp_path_factory.mktemp("tutorial")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    run(*build, cwd=ROOT / "examples" / "tutorial")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def tutorial(tutorial_site, monkeypatch):
    monkeypatch.syspath_prepend(tutorial_site)
