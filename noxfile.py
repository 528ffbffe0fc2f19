"""The checks, each in an environment of its own. Start them with scripts/test."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
ENV = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
TESTING = ["pytest", "pytest-xdist", "hypothesis"]
HF_TESTING = [*TESTING, "peft", "trl", "datasets"]
NEWEST_ONLY = ["--ignore=tests/core/current", "--ignore=tests/hf/current"]


def python(*versions: str) -> str:
    """Return an interpreter of one of these versions, or else the first one's name."""
    homes = [
        (Path(os.environ.get("PYENV_ROOT", "~/.pyenv")), "versions/{}.*/bin/python"),
        (Path("~/.local/share/uv/python"), "cpython-{}.*/bin/python3"),
    ]
    for version in versions:
        found = [sys.executable, shutil.which(f"python{version}")]
        found += [p for home, name in homes for p in home.expanduser().glob(name.format(version))]
        for path in filter(None, found):
            answer = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if answer.startswith(f"Python {version}."):
                return str(path)
    MISSING.add(versions[0])
    return versions[0]


MISSING: set[str] = set()
NEW, OLD = python("3.11", "3.12", "3.13"), python("3.10")
for missing in sorted(MISSING):
    print(f"No Python {missing} was found. If a session needs it: uv python install {missing}")


def install(session: nox.Session, stack: str, *packages: str) -> None:
    session.install("--compile-bytecode", "-c", f"constraints/{stack}.txt", *packages)


def pytest(session: nox.Session, *paths: str) -> None:
    env = {**ENV, "OMP_NUM_THREADS": "1"}
    session.run("pytest", "-q", "-n2", "--dist=loadfile", *paths, *session.posargs, env=env)


def install_newest(session: nox.Session) -> None:
    install(session, "hf", "-e", ".[hf]", *HF_TESTING, "bitsandbytes", "triton")


@nox.session(python=NEW)
def lint(session: nox.Session) -> None:
    """ruff on everything; mypy and the import rules on the source."""
    session.install("-c", "constraints/hf.txt", "-e", ".[hf]", "ruff", "mypy", "types-PyYAML")
    session.install("-c", "constraints/hf.txt", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python=NEW)
def hf(session: nox.Session) -> None:
    """Every test, on the newest stack."""
    install_newest(session)
    pytest(session)


@nox.session(python=NEW)
def hf4(session: nox.Session) -> None:
    """The plugin on the oldest transformers that it supports."""
    install(session, "hf4", "-e", ".[hf]", *HF_TESTING)
    pytest(session, "tests/hf", *NEWEST_ONLY)


@nox.session(python=OLD)
def oldest(session: nox.Session) -> None:
    """The core, with no framework, at the lower bound of each dependency."""
    install(session, "oldest", "-e", ".", *TESTING, "setuptools")  # For torch.compile.
    pytest(session, "tests/core", *NEWEST_ONLY)


@nox.session(python=NEW, reuse_venv=False)
def package(session: nox.Session) -> None:
    """Run the example outside the checkout, installed from a wheel and then from a git URL."""
    with tempfile.TemporaryDirectory() as folder:
        session.run("uv", "build", "--quiet", "--out-dir", folder, external=True)
        shutil.copytree("examples", folder, dirs_exist_ok=True)
        wheel = next(Path(folder).glob("*.whl"))
        for source in (wheel.as_uri(), f"git+{ROOT.as_uri()}"):
            install(session, "hf", "--reinstall-package=fixkit", f"fixkit[hf] @ {source}")
            with session.chdir(folder):
                command = ["fixkit", "run", "python", "finetune.py", "--steps", "2"]
                output = session.run(*command, env=ENV, silent=True)
            if "ran on them in chunks" not in output or "nan" in output.split():
                session.error(f"The example went wrong when installed from {source}:\n{output}")


@nox.session(python=NEW, default=False)
def quick(session: nox.Session) -> None:
    """The tests that start no process and download nothing."""
    install_newest(session)
    pytest(session, "-m", "not slow")


@nox.session(python=NEW, default=False)
def example(session: nox.Session) -> None:
    """An example under fixkit run: the one named, or finetune.py."""
    install(session, "hf", "-e", ".[hf]")
    arguments = session.posargs or ["examples/finetune.py"]
    session.run("fixkit", "run", "python", *arguments, env=ENV)


@nox.session(python=NEW, default=False)
def benchmark(session: nox.Session) -> None:
    """A script in benchmarks/, with every contender installed."""
    install(session, "hf", "-e", ".[hf]", "trl", "cut-cross-entropy", "matplotlib", "setuptools")
    session.run("python", *session.posargs, env=ENV)
