"""Composer's own AdamW, whose weight decay is not scaled by the size of the learning rate."""

from composer.optim import DecoupledAdamW, LinearScheduler

from fixkit.testing import Job, samples
from tests.composer_plugin import driver
from tests.composer_plugin.driver import reported


def test_8_bit_state_keeps_its_weight_decay():
    def run(config, decay):
        job = Job(config)
        optimizer = DecoupledAdamW(job.model.parameters(), 1e-3, eps=1e-4, weight_decay=decay)
        outcome = driver.train(job, optimizers=optimizer, schedulers=LinearScheduler())
        return outcome.weights["lm_head.weight"] - samples.llama().lm_head.weight, outcome

    unpatched, _ = run(None, 9e-4)
    ours, outcome = run({"report": False, "precision": {"optimizer_state": "8bit"}}, 9e-4)
    assert "precision.optimizer_state" in reported(outcome.report, "fixed")
    assert (
        (ours - unpatched).norm()
        < 0.03 * unpatched.norm()
        < 0.2 * (run(None, 0)[0] - unpatched).norm()
    )
