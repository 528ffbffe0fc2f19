"""A run that works is left as it is."""

from pathlib import Path
from typing import Any

import pytest
from torch.testing import assert_close

from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import CHUNKED, Job, assert_same_run, assert_same_weights
from fixkit.testing.reference import plain_loop
from fixkit.testing.samples import ADAM

FIXES = ("init", "tokenizer", "precision", "loss", "collate", "health")


def files_of(checkpoint: Any) -> list[Path]:
    path = Path(checkpoint)
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


class HealthyChecks(Checks):
    leaves_its_name = False
    """Whether the framework itself writes the name of each plugin into a checkpoint."""

    def test_with_nothing_to_fix_nothing_changes(self) -> None:
        unpatched, fixed = (self.train(Job(config, **ADAM)) for config in (None, {"report": False}))
        assert_same_run(fixed, unpatched)
        assert {fix: fixed.statuses(fix) for fix in FIXES} == {f: {"not_needed"} for f in FIXES}

    @pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
    def test_the_loss_curve_is_that_of_a_plain_loop_and_so_of_every_framework(
        self, tied: bool
    ) -> None:
        def job(config: Any = None) -> Job:
            return Job(config, samples.llama(tie_word_embeddings=tied), steps=8, **ADAM)

        fixed = self.train(job(CHUNKED))
        assert_same_run(fixed, plain_loop(job()))
        assert fixed.statuses("loss") == {"fixed"}
        assert not fixed.messages("warning")

    def test_applying_twice_equals_applying_once(self) -> None:
        def job(times: int) -> Job:
            rows = samples.rows(ragged=True)
            config = {**CHUNKED, "collate": {"fill": samples.FILL}}
            return Job(config, rows=rows, batch_size=2, accumulate=2, applications=times)

        once, twice = self.train(job(1)), self.train(job(2))
        assert_close(twice.weights, once.weights, rtol=0, atol=0)
        assert str(twice.report) == str(once.report)

    @pytest.mark.parametrize(
        ("saver", "resumer"), [(CHUNKED, None), (None, CHUNKED)], ids=["from fixkit", "to fixkit"]
    )
    def test_a_checkpoint_resumes_with_and_without_fixkit(
        self, saver: Any, resumer: Any, tmp_path: Path
    ) -> None:
        first = self.train(Job(saver, save_to="saved", **ADAM))
        saved = [file.read_bytes() for file in files_of(first.checkpoint)]
        assert saved
        if not self.leaves_its_name:
            assert not any(
                b"fixkit" in file.replace(bytes(tmp_path), b"").lower() for file in saved
            )
        other = samples.llama(seed=9)
        resumed = self.train(Job(resumer, other, steps=8, resume_from=first.checkpoint, **ADAM))
        assert_same_weights(resumed, plain_loop(Job(steps=8, **ADAM)))

    def test_a_resumed_run_keeps_its_weights_whatever_init_weights_names(self) -> None:
        samples.llama(seed=5).save_pretrained("base")
        config = {**CHUNKED, "init": {"weights": "base"}}
        first = self.train(Job(config, save_to="saved", **ADAM))
        resumed = self.train(Job(config, steps=8, resume_from=first.checkpoint, **ADAM))
        assert_same_weights(resumed, plain_loop(Job(model=samples.llama(seed=5), steps=8, **ADAM)))
