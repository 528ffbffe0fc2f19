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
ENV = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PYTHONDONTWRITEBYTECODE": "",  # Tests start many processes, and each imports a framework.
}
TESTING = ["pytest", "pytest-xdist", "hypothesis", "hatchling"]
HF_TESTING = [*TESTING, "peft", "trl", "datasets"]
# The slow tests run on the newest stack. To repeat them on an older one, pass -m "".
NOT_AGAIN = ["-m", "not slow"]
LITGPT = "tests/no_harm/litgpt_recipes"
LIGHTNING = ["pytorch-lightning", "jsonargparse[signatures]"]
# Checks that use what old releases lack. test_any_release.py has what fixkit does there.
NEED_NEW_TRANSFORMERS = [
    "(pack and conformance)",
    "experts",
    "reentrant",
    "(short and last and update)",
]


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
NEW, OLD, LUDWIG = python("3.11", "3.12", "3.13"), python("3.10"), python("3.12")
for missing in sorted(MISSING):
    print(f"No Python {missing} was found. If a session needs it: uv python install {missing}")


def install(session: nox.Session, stack: str, *packages: str) -> None:
    session.install("-c", f"constraints/{stack}.txt", *packages)


def pytest(session: nox.Session, *options: str) -> None:
    env = {**ENV, "OMP_NUM_THREADS": "1"}
    session.run("pytest", "-q", *options, *session.posargs, env=env)


def newest(session: nox.Session, *options: str) -> None:
    extras = ".[hf,lightning,optim]"
    more = ["bitsandbytes", "triton", "ipykernel", "pillow"]
    install(session, "hf", "-e", extras, *HF_TESTING, *LIGHTNING, *more)
    elsewhere = ["tests/composer_plugin", "tests/ludwig_plugin", "tests/device", LITGPT]
    ignored = [f"--ignore={folder}" for folder in elsewhere]
    pytest(session, "-n2", "--dist=loadfile", "tests", *ignored, *options)


@nox.session(python=NEW)
def hf(session: nox.Session) -> None:
    """The core, the manual, and the HF and Lightning plugins, on the newest stack."""
    newest(session)
    pytest(session, "tests/device")  # The simulated accelerator changes torch for good.


@nox.session(python=NEW)
def composer(session: nox.Session) -> None:
    """The Composer plugin, and the HF plugin on the newest transformers that Composer names."""
    install(session, "composer", "-e", ".[hf,composer,optim]", *HF_TESTING)
    pytest(session, "tests/composer_plugin", "--ignore=tests/composer_plugin/foundry")
    pytest(session, "tests/hf", "--ignore=tests/hf/newest_stack", *NOT_AGAIN)


@nox.session(python=NEW)
def composer5(session: nox.Session) -> None:
    """The Composer plugin with transformers 5, to which `.[hf,composer]` resolves."""
    install(session, "composer5", "-e", ".[hf,composer]", *TESTING, "peft")
    files = [f"tests/composer_plugin/test_{name}.py" for name in ("conformance", "trainer_hooks")]
    # Its Llama cannot be configured to return tuples.
    pytest(session, *files, *NOT_AGAIN, "-k", "not (metrics_are_unchanged and tuple)")


def installed(session: nox.Session) -> set[str]:
    listing = session.run("uv", "pip", "freeze", external=True, silent=True) or ""
    return {line for line in listing.splitlines() if "==" in line}


def old_transformers(session: nox.Session, day: str) -> None:
    """Install the packages of one day, then fixkit, which may change none of them, and test it."""
    pins = Path(f"constraints/{session.name}.txt")
    session.install("-c", str(pins), "torch", "numpy<2")
    others = [line for line in pins.read_text().splitlines() if not line.startswith(("#", "torch"))]
    session.install(f"--exclude-newer={day}", *others, "setuptools")
    before = installed(session)
    session.install("-e", ".[hf]")
    if changed := before - installed(session):
        session.error(f"Installing fixkit replaced {', '.join(sorted(changed))}.")
    session.install(*TESTING)
    files = [f"tests/hf/test_{name}.py" for name in ("any_release", "early_pad", "conformance")]
    pytest(session, *files, *NOT_AGAIN, "-k", f"not ({' or '.join(NEED_NEW_TRANSFORMERS)})")


@nox.session(python=OLD, reuse_venv=False)
def transformers431(session: nox.Session) -> None:
    """The HF plugin on transformers 4.31, the oldest that it supports."""
    old_transformers(session, "2023-08-01")


@nox.session(python=OLD, reuse_venv=False)
def transformers436(session: nox.Session) -> None:
    """The HF plugin on transformers 4.36."""
    old_transformers(session, "2024-01-15")


@nox.session(python=LUDWIG)
def ludwig(session: nox.Session) -> None:
    """The Ludwig plugin on 0.17."""
    install(session, "ludwig", "-e", ".[ludwig]", *TESTING, "bitsandbytes", "ipykernel")
    pytest(session, "tests/ludwig_plugin")


@nox.session(python=OLD)
def ludwig10(session: nox.Session) -> None:
    """The Ludwig plugin on 0.10, with the packages of its day."""
    session.install("--exclude-newer=2024-08-01", "-r", "constraints/ludwig10.txt", "setuptools")
    session.install("-r", "constraints/ludwig10.txt", "-e", ".", *TESTING)
    on_pydantic_1 = [f"tests/core/test_{name}.py" for name in ("config", "plugins", "stored")]
    pytest(session, "tests/ludwig_plugin", *on_pydantic_1, *NOT_AGAIN)


@nox.session(python=OLD)
def oldest(session: nox.Session) -> None:
    """The core, with no framework, at the lower bound of each dependency."""
    install(session, "oldest", "-e", ".", *TESTING, "setuptools")  # For torch.compile.
    pytest(session, "tests/core", "--ignore=tests/core/newest_stack", *NOT_AGAIN)


@nox.session(reuse_venv=False)
@nox.parametrize(
    "python,framework,extras,stack",
    [
        nox.param(NEW, "hf", "hf,optim,testing", "hf", id="hf"),
        nox.param(NEW, "lightning", "hf,lightning", "hf", id="lightning"),
        nox.param(NEW, "composer", "hf,composer", "composer5", id="composer"),
        nox.param(LUDWIG, "ludwig", "ludwig", "ludwig", id="ludwig"),
    ],
)
def package(session: nox.Session, framework: str, extras: str, stack: str) -> None:
    """Outside the checkout, run a framework's example from a wheel and from a git URL."""
    with tempfile.TemporaryDirectory() as built:
        session.run("uv", "build", "--quiet", "--out-dir", built, external=True)
        for source in (next(Path(built).glob("*.whl")).as_uri(), f"git+{ROOT.as_uri()}"):
            install(session, stack, "--reinstall-package=fixkit", f"fixkit[{extras}] @ {source}")
            with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
                shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
                job = shutil.copy(ROOT / "tests/installed_job.py", folder)
                env = {**ENV, "OMP_NUM_THREADS": "1"}
                session.run("python", job, framework, env=env, silent=True)


@nox.session(python=NEW)
def foundry(session: nox.Session) -> None:
    """The Composer plugin in llm-foundry, which needs another transformers."""
    session.install("-e", ".", "llm-foundry==0.22.0", "setuptools<81", "pytest")
    pytest(session, "tests/composer_plugin/foundry")


@nox.session(python=NEW)
def litgpt(session: nox.Session) -> None:
    """litgpt's recipes, which need an older huggingface_hub than transformers does."""
    undeclared = ["requests", "tokenizers<1"]  # It does not start without these.
    install(session, "hf", "-e", ".", "litgpt==0.5.13", *undeclared, "pytest")
    pytest(session, LITGPT)


@nox.session(python=NEW)
def deepspeed(session: nox.Session) -> None:
    """The HF Trainer under DeepSpeed, which every Trainer imports wherever it is installed."""
    install(session, "hf", "-e", ".[hf]", "deepspeed", "setuptools", "pytest")
    pytest(session, "tests/hf/newest_stack/check_deepspeed.py")


@nox.session(python=NEW)
def lint(session: nox.Session) -> None:
    """ruff on everything; mypy and the import rules on the source."""
    tools = ["ruff", "mypy", "types-PyYAML", "import-linter"]
    install(session, "hf", "-e", ".[hf,lightning,testing]", "peft", *LIGHTNING, *tools)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session(python=NEW, default=False)
def quick(session: nox.Session) -> None:
    """The tests that start no process and download nothing."""
    newest(session, "-m", "not slow")


@nox.session(python=NEW, default=False)
def example(session: nox.Session) -> None:
    """An example under fixkit run: the one named, or finetune.py."""
    install(session, "hf", "-e", ".[hf]")
    arguments = session.posargs or ["examples/finetune.py"]
    session.run("fixkit", "run", "python", *arguments, env=ENV)


@nox.session(python=NEW, default=False)
def benchmark(session: nox.Session) -> None:
    """A script in benchmarks/, with every contender installed."""
    peers = ["trl", "cut-cross-entropy"]
    install(session, "hf", "-e", ".[hf,lightning]", *peers, "matplotlib", "setuptools")
    session.run("python", *session.posargs, env=ENV)
