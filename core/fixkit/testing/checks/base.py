"""What every check starts from."""

from pathlib import Path

import pytest

from fixkit.testing.job import Job, Outcome
from fixkit.testing.meter import Meter


class Checks:
    """Runs each check in an empty folder, out of reach of any fixkit config."""

    def train(self, job: Job) -> Outcome:
        """Run ``job`` in the real framework. An adapter's tests supply this."""
        raise NotImplementedError(f"Give {type(self).__name__} a method train(self, job).")

    def metered(self, job: Job) -> tuple[Outcome, int]:
        """Return the outcome, and how many elements the largest tensor of the run had."""
        with Meter() as meter:
            return self.train(job), meter.largest

    @pytest.fixture(autouse=True)
    def _in_an_empty_folder(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.delenv("FIXKIT_CONFIG", raising=False)
        monkeypatch.chdir(tmp_path)
