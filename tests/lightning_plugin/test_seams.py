"""The private names of Lightning that the plugin needs, and what it says when one has moved."""

import lightning as L
import pytest

from fixkit.testing import CHUNKED, Job, assert_same_weights
from fixkit_lightning import FixKit, seams
from tests.lightning_plugin import driver, test_fabric

MOVED = "Lightning has moved a private name: see {} in fixkit_lightning/seams.py."


def test_the_seams_of_a_trainer():
    class Probe(L.Callback):
        def setup(self, trainer, *_, **__):
            assert loader in seams.given_loaders(trainer), MOVED.format("given_loaders")

        def on_before_backward(self, trainer, *_):
            closes.append(seams.closes_window(trainer))

    closes, job = [], Job(accumulate=3, steps=2)
    driver.train(job, data=(loader := driver.loader(job)), callbacks=[Probe()])
    assert closes == [False, False, True, True], MOVED.format("closes_window")


def test_the_seam_of_a_fabric(monkeypatch):
    found, seam = [], seams.fabric_under_construction
    monkeypatch.setattr(seams, seam.__name__, lambda: found.append(seam()) or found[-1])
    fabric = test_fabric.make(callbacks=(callback := FixKit()))
    assert found == [(fabric, [callback])], MOVED.format(seam.__name__)


def test_without_the_end_of_a_window_the_gradients_are_left_alone(monkeypatch):
    monkeypatch.setattr(seams, "closes_window", lambda trainer: None)
    stock, fixed = (driver.train(Job(config, accumulate=2)) for config in (None, CHUNKED))
    assert_same_weights(fixed, stock)
    assert "not weighted by their tokens. Lightning 2.6 is tested." in fixed.messages("warning")


@pytest.mark.parametrize("fix", ["init", "precision", "collate"])
def test_without_its_seam_a_fabric_is_met_late(fix, monkeypatch):
    monkeypatch.setattr(seams, "fabric_under_construction", lambda: (None, []))
    test_fabric.loop(test_fabric.make(callbacks=(callback := FixKit(**CHUNKED))), Job(steps=1))
    assert driver.statuses(callback.report, fix) == {"warning"}
    assert "fixed" in driver.statuses(callback.report, "loss")
