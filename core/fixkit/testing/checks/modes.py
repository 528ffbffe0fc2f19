"""``mode`` and ``strict`` keep their promises, and a run ends with a summary."""

from pathlib import Path
from typing import Any

import pytest
import torch
from torch.testing import assert_close

from fixkit.errors import FixkitError
from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import CHUNKED, Job, Outcome, assert_same_run


class ModeChecks(Checks):
    def _tempted(self, **config: Any) -> tuple[Outcome, torch.Tensor]:
        """Train with dropout, where ``fix`` would load other weights. Return the random state."""
        if not Path("base").exists():
            samples.llama(seed=5).save_pretrained("base")
        config = config and {**CHUNKED, "init": {"weights": "base"}, **config}
        job = Job(config or None, samples.llama(attention_dropout=0.1), **samples.ADAM)
        return self.train(job), torch.get_rng_state()

    def test_observe_is_the_same_bit_for_bit_and_warns_even_if_strict(self) -> None:
        unpatched, state = self._tempted()
        observed, after = self._tempted(mode="observe", strict=True)
        assert_close((observed.weights, after), (unpatched.weights, state), rtol=0, atol=0)
        assert observed.losses == unpatched.losses
        assert not observed.messages("fixed")
        assert "warning" in observed.statuses("init")

    def test_exact_keeps_the_result_and_warns_of_what_it_leaves(self) -> None:
        unpatched, exact = self._tempted()[0], self._tempted(mode="exact")[0]
        assert_same_run(exact, unpatched)
        assert {f.effect for f in exact.report.findings if f.status == "fixed"} == {"same_result"}
        assert exact.report.summary["needs_attention"] == ["init.weights"]

    def test_strict_stops_on_a_warning(self) -> None:
        with pytest.raises(FixkitError, match=r"`strict`.*init\.weights"):
            self._tempted(mode="exact", strict=True)

    def test_strict_lets_a_healthy_run_end_with_one_summary(self, capfd: Any) -> None:
        outcome = self.train(Job({**CHUNKED, "strict": True, "report": True}, accumulate=2))
        assert all(f.effect != "none" for f in outcome.report.findings if f.status == "fixed")
        assert capfd.readouterr().err.count("fixkit summary") == 1
