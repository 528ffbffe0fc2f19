import os
import pty
import signal
import subprocess
import sys
import venv

import pytest

from tests.processes import FIXKIT, run

pytestmark = pytest.mark.slow

RUN = [*FIXKIT, "run"]
PYTHON = [sys.executable, "-c"]


def test_exit_code_arguments_and_streams_pass_through():
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    result = run(*RUN, *PYTHON, code, "--config", "a b", "--help", input="typed", check=False)
    assert (result.returncode, result.stdout) == (7, "['--config', 'a b', '--help'] typed\n")
    assert "no trainer was seen" in result.stderr


def test_a_grandchild_in_another_folder_gets_the_config_and_the_patches(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "my config.yaml").write_text("loss: {chunk_tokens: 77}")
    (tmp_path / "elsewhere/train.py").write_text(
        "import torch, fixkit\n"
        "model = torch.nn.Linear(1, 1, bias=False, device='meta')\n"
        "model.load_state_dict({'weight': torch.full((1, 1), 5.0)})\n"
        "fixkit.apply(model)\n"
        "print(model.weight.item(), fixkit.load_config().loss.chunk_tokens)\n"
    )
    command = ["sh", "-c", f"cd elsewhere && '{sys.executable}' train.py"]
    result = run(*RUN, "--config", "my config.yaml", *command)
    assert result.stdout == "5.0 77\n"
    assert "no trainer was seen" not in result.stderr


@pytest.mark.parametrize("depth", [1, 2])
def test_an_existing_sitecustomize_still_runs_once(tmp_path, depth):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.write(1, b'ran '); NAME = 'own'")
    code = "import sitecustomize; print(sitecustomize.NAME)"
    result = run(*RUN * depth, *PYTHON, code, env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.stdout == "ran " * (depth + 1) + "own\n"  # Each launcher is a Python too.


def test_a_python_without_fixkit_runs_and_says_so(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    result = run(*RUN, tmp_path / "bare/bin/python", "-c", "print('ran')")
    assert result.stdout == "ran\n"
    assert "fixkit: off in" in result.stderr


def test_a_script_can_be_named_alone(tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    assert run(*RUN, "train.py").stdout == "ran\n"


def test_a_bad_config_or_command_is_one_clear_message(tmp_path):
    missing = run(*RUN, "no-such-command", check=False)
    assert missing.returncode == 127
    assert missing.stderr.startswith("fixkit: cannot run 'no-such-command'")
    (tmp_path / "fixkit.yaml").write_text("los: false")
    typo = run(*RUN, *PYTHON, "print('ran')", check=False)
    assert (typo.returncode, typo.stdout) == (2, "")
    assert typo.stderr.startswith(f"fixkit: {tmp_path / 'fixkit.yaml'}: Unknown key 'los'")


COUNT_SIGNALS = """
import os, signal, sys, time
seen = []
signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
print(os.getpid(), flush=True)
while not seen:
    time.sleep(0.001)
time.sleep(0.3)
sys.exit(10 + len(seen))
"""


def waiting_for(number, **options):
    command = [*RUN, *PYTHON, COUNT_SIGNALS, str(int(number))]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    return launcher, int(launcher.stdout.readline())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command_once(number):
    launcher, _ = waiting_for(number)
    launcher.send_signal(number)
    assert launcher.wait(30) == 11


def test_control_c_reaches_the_command_once():
    keyboard, terminal = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    launcher, _ = waiting_for(signal.SIGINT, stdin=terminal, preexec_fn=take_terminal)
    os.write(keyboard, b"\x03")
    assert launcher.wait(30) == 11


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_death_by_a_signal_is_passed_on(number):
    launcher, child = waiting_for(signal.SIGUSR1)
    os.kill(child, number)
    assert launcher.wait(30) == -number


def test_the_command_does_not_outlive_a_killed_launcher(tmp_path):
    launcher, _ = waiting_for(signal.SIGUSR1, env={**os.environ, "TMPDIR": str(tmp_path)})
    launcher.kill()
    assert launcher.communicate(timeout=30)[0] == b""  # The pipe closes only when both have gone.


SHOW_MODE = "import fixkit; c = fixkit.load_config({'mode': 'fix', 'strict': True})\n"
SHOW_MODE += "print(c.mode, c.strict)"


def test_the_mode_and_strict_outrank_the_scripts_own_config():
    assert run(*RUN, *PYTHON, SHOW_MODE).stdout == "fix True\n"
    result = run(*RUN, "--mode", "exact", "--no-strict", *PYTHON, SHOW_MODE)
    assert result.stdout == "exact False\n"


def test_a_bad_mode_is_refused_before_the_command_starts():
    result = run(*RUN, "--mode", "exakt", *PYTHON, "print('ran')", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "'observe'" in result.stderr


def test_a_process_that_imports_no_framework_imports_nothing_more():
    code = "import sys; print(*sys.modules)"
    plain, under = (set(run(*start, *PYTHON, code).stdout.split()) for start in ([], RUN))
    assert under - plain <= {"sitecustomize"}


@pytest.mark.parametrize("watched", ["outer.inner", "json"])
def test_another_package_patches_its_modules_once_each_is_whole(tmp_path, watched):
    for name, text in {
        "other-1.dist-info/METADATA": "Name: other\nVersion: 1\n",
        "other-1.dist-info/entry_points.txt": "[fixkit]\nother = other_plugin\n",
        "other_plugin.py": "import fixkit\n"
        "@fixkit.hookimpl\n"
        "def fixkit_watch_imports():\n"
        "    def patch(module):\n"
        "        module.seen = [*getattr(module, 'seen', []), hasattr(module, 'loads')]\n"
        f"    return dict.fromkeys(['outer', '{watched}'], patch)\n",
        "outer/__init__.py": "import outer.inner\nloads = 1\n",
        "outer/inner.py": "loads = 1\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = f"import {watched}, outer, fixkit; fixkit.enable(); print(outer.seen, {watched}.seen)"
    result = run(*RUN, *PYTHON, code, env={"PYTHONPATH": str(tmp_path)})
    assert result.stdout == "[True] [True]\n"
