"""The conformance suite's checks for two ranks, under DDP."""

import functools

import pytest
import torch

from fixkit.testing import ranks
from tests.hf import driver
from tests.processes import run, two_ranks


@pytest.mark.slow
def test_the_trainer_on_two_ranks():
    assert run(*two_ranks(), "-m", __name__).stdout.count("every check passed") == 2


if __name__ == "__main__":
    from tests.hf import unchanged_script  # noqa: F401  For its shim of "cpu:0".

    for averaged in (False, True):
        settings = {
            "average_tokens_across_devices": averaged,
            "ddp_find_unused_parameters": averaged,
        }
        for check in ranks.CHECKS:
            check(functools.partial(driver.train, **settings), "ddp")
    print("every check passed")
    torch.distributed.destroy_process_group()
