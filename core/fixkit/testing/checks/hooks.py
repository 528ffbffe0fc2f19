"""An adapter calls the hooks in the documented order, for any plugin."""

from collections.abc import Callable
from typing import Any

import pytest

import fixkit.session
from fixkit import hookspecs
from fixkit.plugins import load_plugins
from fixkit.run import Run
from fixkit.stages import STAGES
from fixkit.testing import samples
from fixkit.testing.checks.base import Checks
from fixkit.testing.job import Job

ORDER = [
    "fixkit_validate",
    "fixkit_load_weights",
    "fixkit_normalize_tokenizer",
    "fixkit_set_precision",
    "fixkit_chunk_loss",
    "fixkit_fix_model",
    "fixkit_wrap_collator",
    "fixkit_watch_steps",
    "fixkit_check_health",
]


class Recorder:
    """A third party's plugin that implements every hook of ``ORDER``, and notes the calls."""

    def __init__(self) -> None:
        self.calls: list[str] = []
        for name in ORDER:
            setattr(self, name, self._noting(name))

    def _noting(self, name: str) -> Callable[[Run], None]:
        @hookspecs.hookimpl
        def note(run: Run) -> None:
            self.calls.append(name)

        return note

    @property
    def first_calls(self) -> list[str]:
        return list(dict.fromkeys(self.calls))


def recording(monkeypatch: pytest.MonkeyPatch) -> Recorder:
    """Return a recorder that every new session gets."""
    recorder = Recorder()

    def with_recorder(extra: Any = ()) -> Any:
        return load_plugins([*extra, recorder])

    monkeypatch.setattr(fixkit.session, "load_plugins", with_recorder)
    return recorder


class HookChecks(Checks):
    @pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
    def test_hooks_are_first_called_in_the_documented_order(
        self, monkeypatch: pytest.MonkeyPatch, half: bool
    ) -> None:
        recorder = recording(monkeypatch)
        model = samples.llama().half() if half else samples.llama()
        self.train(Job({"report": False}, model=model, steps=1, scaler=half))
        assert recorder.first_calls == ORDER

    def test_turning_built_in_fixes_off_leaves_other_plugins_running(
        self, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        recorder = recording(monkeypatch)
        self.train(Job({"report": False, **dict.fromkeys(STAGES, False)}, steps=1))
        assert recorder.first_calls == ORDER
