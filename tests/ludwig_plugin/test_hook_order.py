"""The order of the hooks' first calls, on the paths that the conformance suite does not take."""

import pytest

import fixkit
import fixkit_ludwig
from fixkit.stages import STAGES
from fixkit.testing.checks.hooks import ORDER, recording
from tests.ludwig_plugin import tiny
from tests.ludwig_plugin.tiny import QUIET, ROWS

# Ludwig generates from one unpadded prompt at a time, so prediction has no collator.
PREDICTING = ORDER[: ORDER.index("fixkit_wrap_collator")]
ALL_OFF = {**dict.fromkeys(STAGES, False), **QUIET}


def saved(model):
    *_, folder = tiny.train(model, skip_save_model=False)
    return f"{folder}/model"


@pytest.mark.parametrize("more", [{}, {"adapter": {"type": "lora"}}], ids=["full", "lora"])
def test_in_training_loading_and_prediction(base, monkeypatch, more):
    fixes = {"init": {"weights": base("healthy")}, **QUIET}
    recorder = recording(monkeypatch)
    folder = saved(tiny.build(tiny.config(base("healthy"), **more), fixes)[0])
    assert recorder.first_calls == ORDER

    # On 0.17 only the init fix can load a model.
    for config in (fixes, {**ALL_OFF, "init": True}):
        recorder = recording(monkeypatch)
        model = fixkit_ludwig.load(folder, config)
        tiny.responses(model)
        assert recorder.first_calls == PREDICTING
        tiny.train(model)
        assert recorder.first_calls == ORDER


@pytest.mark.parametrize("fixes", [QUIET, ALL_OFF], ids=["on", "off"])
def test_in_online_training(base, monkeypatch, fixes):
    recorder = recording(monkeypatch)
    tiny.build(tiny.config(base("healthy")), fixes)[0].train_online(ROWS.copy())
    assert recorder.first_calls == ORDER


def test_before_ludwig_generates_by_itself(base, monkeypatch):
    folder = saved(tiny.build(tiny.config(base("healthy")))[0])
    recorder = recording(monkeypatch)
    model = fixkit_ludwig.load(folder, QUIET)
    with pytest.raises(ValueError, match=r"quantiz|GPU"):  # Ludwig refuses, after the hooks.
        model.generate("Sky?")
    assert recorder.first_calls == PREDICTING
    assert "LudwigModel.generate" in tiny.topics(fixkit.apply(model), "not_needed", "collate")


def test_no_plugin_is_given_init_weights_for_a_trained_model(base):
    sources = []

    class Loader:
        @fixkit.hookimpl
        def fixkit_load_weights(self, run):
            sources.append(run.config.init.weights)

    model, report = tiny.build(tiny.config(base("healthy")))
    tiny.train(model)
    fixkit.Session.of(model).plugins.register(Loader())
    fixkit.apply(model, {"init": {"weights": base("healthy")}, **QUIET})
    assert sources == [None]
    assert fixkit.Session.of(model).config.init.weights is not None
    assert "trained by Ludwig" in tiny.topics(report, "not_needed", "init")


def test_another_plugins_collator_is_used_when_ours_is_off(base):
    sizes = []

    class Counter:
        @fixkit.hookimpl
        def fixkit_wrap_collator(self, collate_fn):
            return lambda samples: sizes.append(len(samples)) or collate_fn(samples)

    model, _ = tiny.build(tiny.config(base("healthy")), {"collate": False, **QUIET})
    fixkit.Session.of(model).plugins.register(Counter())
    tiny.train(model)
    assert sizes[0] == len(ROWS)
