import mmap
import os
import subprocess
import sys

import pytest
from torch import nn
from typer.testing import CliRunner

import fixkit
from fixkit.commands.cli import app
from fixkit.commands.doctor import shared_memory
from fixkit.commands.doctor.environment import is_supported
from tests.processes import run


@pytest.fixture(autouse=True)
def segments(tmp_path, monkeypatch):
    folder = tmp_path / "shared memory"
    folder.mkdir()
    monkeypatch.setattr(shared_memory, "FOLDER", folder)
    monkeypatch.setenv("COLUMNS", "80")
    return folder


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a distribution with one plugin on the path."""
    modules = []

    def install(distribution, name, source, version="1.0"):
        site = tmp_path / f"site_{name}"
        info = site / f"{distribution}-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[fixkit]\n{name} = plugin_{name}\n")
        (site / f"plugin_{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        modules.append(f"plugin_{name}")

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def doctor(*arguments, code=0):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("version", "supported"),
    [("0.10.4", True), ("0.17.0.dev3+cpu", True), ("0.11.0", False), ("nightly", False)],
)
def test_versions(version, supported):
    assert is_supported(version, ">=0.10.4,<0.11 or ==0.17.*") == supported


def test_an_adapters_frameworks_are_listed_as_supported_or_not(install):
    hook = "@fixkit.hookimpl\ndef fixkit_list_frameworks(): return {'loops': '>=2', 'gone': ''}"
    install("loops", "looping", f"import fixkit\n{hook}", version="1.5")
    text = flat(doctor())
    assert "loops 1.5 not supported: install >=2" in text
    assert "gone" in text.split("not installed")[1].split("Plugins")[0]
    assert "looping (loops)" in text


HALF_VALID = """import fixkit
@fixkit.hookimpl
def fixkit_chunk_loss(run): raise AssertionError("A plugin that failed was called.")
@fixkit.hookimpl
def fixkit_misspelt(run): pass
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent_module", "ModuleNotFoundError: No module named 'absent_module'"),
        ("raise SystemExit('[red]\\x1b[2J')", "SystemExit: [red]\\x1b[2J"),
        (HALF_VALID, "PluginValidationError: unknown hook 'fixkit_misspelt'"),
    ],
    ids=["import", "exit", "hook"],
)
def test_someone_elses_broken_plugin_is_named_and_stops_nothing(install, source, reason):
    install("other", "broken", source)
    assert f"failed broken (other): {reason}" in flat(doctor())
    model = nn.Linear(2, 2).half()
    (warning,) = (f for f in fixkit.apply(model).findings if f.status == "warning")
    assert "broken of other" in warning.message
    assert model.weight.element_size() == 4


def test_a_broken_plugin_of_our_own_stops_a_run_but_not_the_doctor(install):
    install("fixkit", "broken", "raise ImportError('half installed')")
    with pytest.raises(fixkit.FixkitError, match="half installed"):
        fixkit.apply(nn.Linear(2, 2))
    text = flat(doctor(code=1))
    assert "ImportError: half installed. No run can start." in text
    assert "Shared memory" in text


def test_the_config_is_shown_with_its_origin(tmp_path, monkeypatch):
    assert "The defaults" in doctor()
    project, named = tmp_path / "pyproject.toml", tmp_path / "named.yaml"
    project.write_text("[tool.fixkit]\nloss.chunk_tokens = 512\nhealth = false\n")
    named.write_text("{}")
    text = flat(doctor())
    assert f"[tool.fixkit] in {project}, found from the working folder" in text
    assert "chunk_tokens: 512 (default: null)" in text
    assert "health enabled: false (default: true)" in text
    assert f"{named}, named by --config" in flat(doctor("--config", "named.yaml"))
    monkeypatch.setenv("FIXKIT_CONFIG", str(named))
    assert f"{named}, named by FIXKIT_CONFIG" in flat(doctor())


def test_a_plugins_own_section_is_shown_whether_it_is_set_or_not(tmp_path, install):
    source = """import fixkit
class Clip(fixkit.Section):
    norm: float = 1.0
@fixkit.hookimpl
def fixkit_add_config(): return {"clip": Clip}
"""
    install("clipper", "clip", source)
    assert "clip enabled=true norm=1.0" in flat(doctor())
    (tmp_path / "fixkit.yaml").write_text("clip: {norm: 2}")
    assert "clip norm: 2.0 (default: 1.0)" in flat(doctor())


def test_a_broken_config_is_explained_and_the_rest_is_still_shown(tmp_path, monkeypatch):
    (tmp_path / "fixkit.yaml").write_text("loss: {chunk_token: 5}")
    broken, rest = doctor(code=1).split("broken  ")[1].split("Shared memory")
    assert "chunk_token" in broken
    assert "None of yours" in rest
    monkeypatch.setenv("FIXKIT_CONFIG", "absent.yaml")
    assert "which does not exist" in flat(doctor(code=1))


def test_segments_are_in_use_or_stale_and_the_command_clears_only_the_stale(segments):
    live, stale = ["000000_locals", "000000_barrier"], ["000001_locals", "000001_epoch_data"]
    others = ["000001_notes", "torch_1_locals"]
    for name in live + stale + others:
        (segments / name).write_bytes(bytes(64))
    (segments / "000002_locals").symlink_to(segments / "000001_notes")
    before = sorted(os.listdir(segments))
    with open(segments / live[0], "r+b") as file, mmap.mmap(file.fileno(), 0):
        text = doctor()
    assert f"000000_* 2 segments, 128 bytes: in use by process {os.getpid()}" in flat(text)
    assert "000001_* 2 segments, 128 bytes: probably stale" in flat(text)
    assert sorted(os.listdir(segments)) == before
    subprocess.run(text[text.index("rm --") :], shell=True, check=True)
    assert sorted(os.listdir(segments)) == sorted({*before} - {*stale})


def test_another_users_segments_are_not_listed(segments, monkeypatch):
    (segments / "000000_locals").touch()
    someone_else = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: someone_else)
    assert "None of yours" in doctor()


def test_a_model_with_nothing_to_build_it_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = flat(doctor("some/model", code=1))
    assert "Nothing that is installed can build some/model. Run `pip install transformers`." in text


@pytest.mark.slow
def test_help_and_doctor_without_a_model_import_nothing_heavy(segments):
    code = f"""import sys, pathlib, fixkit.commands.cli
fixkit.commands.cli.app(["--help"], standalone_mode=False)
assert not {{"torch", "numpy", "pydantic", "pluggy"}} & {{*sys.modules}}
from fixkit.commands.doctor import shared_memory
shared_memory.FOLDER = pathlib.Path({str(segments)!r})
fixkit.commands.cli.app(["doctor"], standalone_mode=False)
assert not {{"torch", "transformers"}} & {{*sys.modules}}
"""
    text = run(sys.executable, "-c", code).stdout
    assert all(word in text for word in ("plan", "doctor", "Frameworks", "torch"))
