"""Under fixkit run, a broken script gives what the correct script gives without fixkit."""

import re
import sys

import pytest
import torch

from tests.hf import tiny
from tests.processes import FIXKIT, free_port, run, two_ranks

pytestmark = pytest.mark.slow

SCRIPT = ["-m", "tests.hf.unchanged_script"]


def accelerate_launch():
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]
    return [*launch, f"--main_process_port={free_port()}"]


@pytest.mark.parametrize(("launcher", "ranks"), [(accelerate_launch, 1), (two_ranks, 2)])
def test_a_broken_script_is_rescued(launcher, ranks, tmp_path):
    if ranks == 1:
        failed = run(sys.executable, *SCRIPT, "failed", "--broken", check=False)
        assert "meta tensor" in failed.stderr
    run(*launcher(), *SCRIPT, "unpatched")
    # The script's large eps would keep fp16 weights finite, so the upcast must be asked for.
    (tmp_path / "fixkit.yaml").write_text(
        "loss: {chunk_tokens: 8}\nprecision: {upcast: true}\n"
        "collate: {fill: {input_ids: 0, attention_mask: 0, labels: -100}}\n"
    )
    printed = run(*FIXKIT, "run", *launcher(), *SCRIPT, "fixed", "--broken").stderr

    for rank in range(ranks):
        unpatched, fixed = (torch.load(f"{name}{rank}.pt") for name in ("unpatched", "fixed"))
        for case in unpatched:
            tiny.assert_same_run(fixed[case][0], unpatched[case][0])
            torch.testing.assert_close(fixed[case][1:], unpatched[case][1:], rtol=1e-5, atol=0)
    reports = printed.split("fixkit report")[1:]
    assert len(reports) == len(unpatched)
    for report in reports:
        for fix in ("init", "precision", "loss", "collate"):
            assert f"{fix:11}fixed" in report
    assert re.search(r"^loss +fixed .*teacher.*lm_head.*\b8\b", reports[-1], re.MULTILINE)
    assert not re.findall(r"^\w+ +warning .*", printed, re.MULTILINE)
    assert "no trainer" not in printed
