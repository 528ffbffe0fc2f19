import importlib.machinery
import importlib.util
import os
import re
import socket
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from fixkit import FixkitError
from fixkit.commands.cli import app
from fixkit.commands.selftest import command, devices, heads, loss_checks, timing
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.gradients import AccumulatedGrads

CPU = torch.device("cpu")
FIGURES = r"\d+\.\d\dx, [\d,]+ MiB, \d\.\de-\d\d"


def selftest(*arguments):
    result = CliRunner().invoke(
        app, ["selftest", "--device=cpu", *arguments], catch_exceptions=False
    )
    return result.exit_code, result.stdout


def cells(output, name):
    row = next(line for line in output.splitlines() if line.startswith(name + "  "))
    return re.split(r"\s{2,}", row)[1:]


def out_of_memory(*_):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 3.91 GiB.")


@pytest.fixture
def only_timing(monkeypatch):
    """No checks, and a head that is chunked although it is small."""
    monkeypatch.setattr(command, "_show_checks", lambda device: [])
    with_fixkit = heads.Inputs.with_fixkit
    monkeypatch.setattr(heads.Inputs, "with_fixkit", lambda x: with_fixkit(x, 16))


@pytest.fixture
def install(monkeypatch):
    def install(name, **members):
        module = types.ModuleType(name)
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)

    return install


def test_it_passes_offline_whatever_the_users_config_says(monkeypatch, tmp_path):
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    monkeypatch.setenv("FIXKIT_MODE", "observe")
    (tmp_path / "fixkit.yaml").write_text("loss: [broken")
    code, output = selftest()

    assert (code, connections, os.environ["FIXKIT_MODE"]) == (0, [], "observe"), output
    assert [file.name for file in tmp_path.iterdir()] == ["fixkit.yaml"]
    skipped = 0 if importlib.util.find_spec("transformers") else 5
    assert f" 0 failed, {skipped} skipped" in output.splitlines()[-1]
    assert output.count("It needs transformers.") == skipped
    for fix in ("init", "precision", "collate", "health", "loss"):
        assert re.search(rf"^{fix} .* ok ", output, re.MULTILINE)
    for name in ("plain torch", "fixkit"):
        assert [bool(re.fullmatch(FIGURES, cell)) for cell in cells(output, name)] == [True] * 3
    assert f"torch {torch.__version__}" in output
    assert "Triton kernels: did not run" in output
    assert output.isascii()
    assert max(map(len, output.splitlines())) <= 100


@pytest.mark.parametrize(
    ("multiply", "status"), [(lambda *_: None, "WRONG"), (lambda *_: 1 / 0, "ERROR")]
)
def test_one_faulty_fix_gives_exit_code_1_and_hides_no_other(multiply, status, monkeypatch):
    monkeypatch.setattr(loss_checks, "_CASES", loss_checks._CASES[:1])
    monkeypatch.setattr(AccumulatedGrads, "multiply", multiply)
    code, output = selftest("--no-timing")
    assert code == 1
    assert re.search(rf"token-weighted accumulation +{status}", output)
    assert re.search(r"deferred cross-entropy, fp16 +ok", output)
    assert re.match(r"FAILED: \d+ ok, 1 failed", output.splitlines()[-1])
    assert "bare matmuls" not in output


@pytest.mark.usefixtures("only_timing")
def test_a_wrong_loss_gets_no_timing(monkeypatch):
    gain = Transform.gain.fget
    monkeypatch.setattr(Transform, "gain", property(lambda self: 1.03 * gain(self)))
    code, output = selftest()
    assert code == 1
    assert [cell.split(",")[0] for cell in cells(output, "fixkit")] == ["WRONG"] * 3


@pytest.mark.usefixtures("only_timing")
@pytest.mark.parametrize(
    ("victim", "cell", "code"),
    [("plain torch", "out of memory", 0), ("fixkit", "OUT OF MEMORY", 1)],
)
def test_running_out_of_memory_fails_only_where_plain_torch_fits(victim, cell, code, monkeypatch):
    step = timing._step
    monkeypatch.setattr(
        timing,
        "_step",
        lambda name, *args: out_of_memory() if name == victim else step(name, *args),
    )
    exit_code, output = selftest()
    assert (exit_code, cells(output, victim)) == (code, [cell] * 3)
    (other,) = {"plain torch", "fixkit"} - {victim}
    assert re.fullmatch(FIGURES, cells(output, other)[0])


@pytest.mark.usefixtures("only_timing")
def test_a_peer_that_is_wrong_or_raises_is_a_cell(install):
    def halved(weight, hidden, labels):
        return F.cross_entropy(F.linear(hidden, weight).float(), labels) / 2

    def raises(hidden, weight, labels):
        raise RuntimeError("0 active drivers")

    install("liger_kernel")
    install("liger_kernel.transformers", LigerFusedLinearCrossEntropyLoss=lambda: halved)
    install("cut_cross_entropy", linear_cross_entropy=raises)
    code, output = selftest()
    assert code == 0
    assert [cell.split(", ")[-1] for cell in cells(output, "Liger")] == ["5.0e-01"] * 3
    assert cells(output, "CCE") == ["error"] * 3
    assert output.count("0 active drivers") == 1


def test_a_check_whose_reference_does_not_fit_is_skipped(monkeypatch):
    monkeypatch.setattr(heads.Inputs, "in_fp32", out_of_memory)
    check = next(loss_checks.loss_checks(CPU, heads.Shape.of_llama(5120, 64)))
    assert check.outcome().status == "skipped"


@pytest.mark.parametrize(
    ("free_gib", "tflops", "checks", "timed"),
    [(78, 50, 1, 1), (23, 50, 2, 1), (7, 50, 4, 2), (78, 0.1, 8, 8)],
)
def test_the_size_follows_memory_and_speed(free_gib, tflops, checks, timed, monkeypatch):
    def matmul_seconds(x):
        return 6 * x.labels.numel() * x.head.weight.numel() / (tflops * 1e12)

    monkeypatch.setattr(heads, "_DIVISORS", (64, 32, 16, 8, 4, 2, 1))
    monkeypatch.setattr(heads, "free_bytes", lambda device: free_gib << 30)
    monkeypatch.setattr(heads, "matmul_seconds", matmul_seconds)
    meta = torch.device("meta")
    assert loss_checks.shape_of_checks(meta) == heads.Shape.of_llama(5120, checks)
    assert timing.shape_of_timing(meta, torch.bfloat16) == heads.Shape.of_llama(8192, timed)


def test_the_peak_is_of_the_work_alone():
    held = torch.ones(4000)

    def work():
        for size in (1000, 3000, 2000):
            held[:size].clone()

    assert [devices.peak_bytes(work, CPU) for _ in range(2)] == [4 * 3000] * 2


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_torch_cannot_use_is_an_error(name):
    with pytest.raises(FixkitError, match="Give --device one that it has"):
        selftest(f"--device={name}")
