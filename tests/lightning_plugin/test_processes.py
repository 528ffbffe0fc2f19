"""Scripts in processes of their own: under ``fixkit run``, and with spawned workers."""

import json
import sys

import pytest
import torch
from torch.testing import assert_close

from fixkit.testing import Job, plain_loop
from tests import processes
from tests.lightning_plugin.bigram import Bigram, ragged_rows

pytestmark = pytest.mark.slow

UNCHANGED = [sys.executable, "-m", "tests.lightning_plugin.unchanged_script"]
LOOPS = ("with_a_trainer", "with_fabric")


def reference(model, **settings):
    rows = [
        {"attention_mask": [1] * len(row["labels"]), **{key: row[key].tolist() for key in row}}
        for row in ragged_rows()
    ]
    return plain_loop(Job(model=model, rows=rows, steps=2, **settings)).weights


def test_with_no_config_a_script_is_left_alone_and_loads_next_to_nothing():
    results = json.loads(processes.run(*UNCHANGED).stdout)
    assert "equal size" in results["with_a_trainer"]
    assert not {"fixkit.session", "fixkit_lightning.callback"} & set(results["loaded"])


def test_fixkit_run_needs_no_config():
    result = processes.run(*processes.FIXKIT, "run", *UNCHANGED)
    for loop in LOOPS:
        trained = torch.tensor(json.loads(result.stdout)[loop])
        assert_close(trained, reference(Bigram())["head.bias"])
    assert result.stderr.count("fixkit report") == result.stderr.count("fixkit summary") == 2
    assert "no trainer" not in result.stderr


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawn")
    script = processes.ROOT / "tests/lightning_plugin/spawning_script.py"
    result = processes.run(sys.executable, script, "results.pt", cwd=folder)
    return {**torch.load(folder / "results.pt"), "stderr": result.stderr}


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_weights_and_the_report_reach_the_parent(strategy, parent):
    weights, report, evaluated = parent[strategy]
    right = reference(Bigram().half().float(), optimizer="adamw", lr=0.01)
    assert_close(weights, right, rtol=1e-4, atol=1e-5)
    for fix in ("init", "precision", "loss", "collate"):
        assert (fix, "fixed") in report, "If init: see launching_trainer in private_api.py."
    assert "warning" not in {status for _, status in report}
    # New workers must not load init.weights over what was trained.
    assert evaluated == pytest.approx(right["head.bias"].sum().item(), abs=1e-4)


def test_fabric_takes_fixkit_into_its_workers(parent):
    bias, report = parent["fabric"]
    assert bias == Bigram().half().head.bias.tolist()
    assert ("collate", "fixed") in report
