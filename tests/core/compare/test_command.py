"""``fixkit compare`` as a user runs it."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.processes import FIXKIT, run, two_ranks

pytestmark = pytest.mark.slow

COMPARE = [*FIXKIT, "compare", "--steps", "3"]
PYTHON = [sys.executable, "-c"]
SCRIPT = Path(__file__).with_name("script.py")


def files():
    """Everything in the working folder, with what would show a change."""
    return {
        path: (path.lstat().st_ino, path.is_dir() or (path.lstat().st_ctime_ns, path.read_bytes()))
        for path in Path().rglob("*")
    }


def left_behind():
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cwd() == os.getcwd() and process.pid != os.getpid():
                found.append(process.cmdline())
    return found


def compare(*command, **options):
    for name in ("best.pt", "model.safetensors"):
        Path(name).write_text("the user's")
    before = files()
    result = run(*COMPARE, *command, check=False, **options)
    assert (files(), left_behind()) == (before, []), result.stdout + result.stderr
    return result


def column(result, measure):
    line = next(line for line in result.stdout.splitlines() if line.startswith(measure))
    return line.removeprefix(measure).split()[1:]


@pytest.mark.parametrize("launcher", [list, two_ranks])
def test_a_healthy_script_agrees(launcher):
    result = compare(*launcher(), SCRIPT, "healthy")
    assert result.returncode == 0, result.stdout + result.stderr
    for measure in ("loss", "gradient norm", "weight change"):
        without, fixed = column(result, measure)
        assert float(without) == float(fixed) > 0
    # Adam's first step moves each of the 1,640 weights by the rate. Replicas count once.
    assert float(column(result, "weight change")[0]) == pytest.approx(1e-3 * 1640**0.5, rel=0.01)
    assert len(column(result, "peak memory")) == len(column(result, "step time")) == 4
    assert ("Of 2 ranks" in result.stdout) == (launcher is two_ranks)


@pytest.mark.parametrize("ranks", [[], ["--fork"]], ids=["one rank", "two ranks"])
@pytest.mark.parametrize(
    ("case", "code", "shown"),
    [
        ("rescued", 1, ["was rescued", "Cannot copy out of meta tensor"]),
        ("changed", 1, ["At step 1", "Why\nhalve      changed_result [bold]Too large."]),
        ("unrepeatable", 2, ["cannot tell", "not repeatable"]),
    ],
    ids=["rescued", "changed", "unrepeatable"],
)
def test_a_script_that_does_not_agree(case, code, shown, ranks):
    result = compare(SCRIPT, case, *ranks)
    assert result.returncode == code, result.stdout + result.stderr
    assert [text for text in shown if text not in result.stdout] == [], result.stdout


EVERY_WRITE = """
import io, os, pathlib, pickle, shutil, sqlite3, subprocess, tarfile, tempfile
from pathlib import Path
assert not os.path.exists("new") and pickle.loads(pickle.dumps(open)) is open
Path("old/a").write_text("A")
with open("old/b", "a") as file:
    file.write("B")
assert (Path("old/a").read_text(), open("old/b").read()) == ("A", "bB")
with open("link", "r+") as file:
    file.truncate(0)
os.truncate("old/c", 0)
Path("old/c").touch()
os.chmod("old/c", 0)
os.link("old/c", "hard")
Path("hard").write_text("C")
with tempfile.NamedTemporaryFile("w", dir="old", delete=False) as file:
    file.write("D")
os.replace(file.name, "old/d")
assert Path("old/d").read_text() == "D"
os.remove("link")
os.symlink("hard", "link")
sqlite3.connect("old/runs.db").execute("create table runs (name)")
tarfile.open("best.pt", "w").close()
os.makedirs("new/deeper")
shutil.copy2("old/c", "new/deeper/dated")
os.rename("new/deeper", "new/renamed")
with tempfile.TemporaryDirectory(dir="new") as folder:
    subprocess.run(["cp", "old/c", folder], check=True)
os.symlink(os.path.abspath("old/b"), "latest")
os.replace("latest", "old/d")
sqlite3.connect("old/d").close()
Path("old/d").write_text("through the link")
(new := sqlite3.connect("new/runs.db")).execute("pragma journal_mode=wal")
new.execute("create table runs (name)")
os.rename("old/checkpoint", "new/backup")
assert Path("new/backup/weights").read_text() == "weights"
shutil.rmtree("old")
os.makedirs("old")
shutil.copytree("new/backup", "old/checkpoint")
try:
    io.FileIO("old/a", "w")
except PermissionError:
    print("[red]all done\\x1b]0;")
os._exit(0)
"""


def test_a_script_with_no_step_cannot_be_told_and_changes_no_file():
    Path("old/checkpoint").mkdir(parents=True)
    for name in ("a", "b", "c", "d", "checkpoint/weights"):
        Path("old", name).write_text(Path(name).name)
    os.utime("old/c", (0, 0))
    Path("old/runs.db").touch()
    Path("link").symlink_to("old/c")
    result = compare(*PYTHON, EVERY_WRITE)
    assert result.returncode == 2
    assert "makes no optimizer step" in result.stdout, result.stdout
    assert result.stdout.count("[red]all done\\x1b]0;") == 2


OTHER_PROGRAMS = """
import os, shutil, sys
if os.path.exists("jobs"):
    sys.exit()
for folder in ("jobs", "backup", "staged", "trash"):
    os.mkdir(folder)
open("own", "w").close()
os.system("echo another job > jobs/other; mv a backup; mv b own; mv c trash; mv d staged")
open("own", "w").close()
shutil.rmtree("trash")
os.rename("staged", "old")
"""


def test_no_file_is_lost_that_another_program_moves_or_makes():
    Path("old").mkdir()
    for name in "abcd":
        Path(name).write_text(name)
    result = run(*COMPARE, *PYTHON, OTHER_PROGRAMS, check=False)
    kept = {str(path): path.read_text() for path in Path().rglob("*") if path.is_file()}
    moved = {"backup/a": "a", "own": "b", "trash/c": "c", "staged/d": "d"}
    assert kept == {**moved, "jobs/other": "another job\n"}
    assert all(name in result.stderr for name in kept)
    assert "makes no optimizer step" in result.stdout, result.stdout


def test_the_run_without_fixkit_is_so_even_under_fixkit_run():
    code = "import os, sys; sys.exit('mode ' + os.environ['FIXKIT_MODE'])"
    result = compare(*FIXKIT, "run", "--mode", "exact", *PYTHON, code)
    modes = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("  mode")]
    assert (result.returncode, modes) == (2, ["observe", "exact"])


def test_a_python_that_cannot_be_reached_is_ended_before_it_saves():
    code = "import time, torch; time.sleep(60); open('best.pt', 'w')"
    result = compare("env", "PYTHONPATH=.", *PYTHON, code)
    assert result.returncode == 2
    assert "cannot reach" in result.stderr


@pytest.mark.parametrize(
    "words", [["no-such-command"], ["--steps", "0", "true"], ["--config", "none.yaml", "true"]]
)
def test_an_error_of_ours_exits_with_2(words):
    result = compare(*words)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr


def test_control_c_ends_every_process_and_removes_the_new_files():
    code = "import subprocess, time\n"
    code += "subprocess.Popen('sleep 60 &', shell=True, start_new_session=True).wait()\n"
    code += "open('started', 'w'); time.sleep(60)"
    launcher = subprocess.Popen(
        [*COMPARE, *PYTHON, code], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while launcher.poll() is None and not os.path.exists("started"):
        time.sleep(0.05)
    launcher.send_signal(signal.SIGINT)
    assert (launcher.wait(60), files(), left_behind()) == (130, {}, [])
