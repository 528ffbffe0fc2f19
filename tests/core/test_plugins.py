"""Built-in fixes are plugins like any other."""

import copy
import importlib.metadata
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fixkit
from fixkit.stages import STAGES

QUIET = {"report": False}


class ScaleConfig(fixkit.Section):
    factor: float = 2.0


class Scale:
    """Has a section, and works in the precision stage."""

    def __init__(self):
        self.seen = []

    @fixkit.hookimpl
    def fixkit_add_config(self):
        return {"scale": ScaleConfig}

    @fixkit.hookimpl
    def fixkit_set_precision(self, run):
        self.seen.append(run.config.scale.factor)


def outcomes(report, fix):
    return [(found.status, found.setting) for found in report.findings if found.fix == fix]


def test_each_built_in_fix_offers_its_section_through_the_hook():
    offered = fixkit.Session().plugins.hook.fixkit_add_config()
    assert sorted(name for sections in offered for name in sections) == sorted(
        [*STAGES, "checkpoint"]
    )
    assert list(fixkit.Config().model_dump()) == ["mode", "strict", *STAGES, "checkpoint", "report"]


def test_turning_a_built_in_fix_off_leaves_another_plugins_hook_running():
    plugin, model = Scale(), nn.Linear(2, 2).half()
    session = fixkit.Session({"precision": False, **QUIET}, plugins=[plugin])
    session.fix(session.describe(model))
    assert plugin.seen == [2.0]
    assert model.weight.dtype == torch.float16
    assert outcomes(session.report, "precision") == [("not_needed", "precision")]


def test_turning_another_plugin_off_leaves_the_built_in_fix_running():
    plugin, model = Scale(), nn.Linear(2, 2).half()
    session = fixkit.Session({"scale": False, **QUIET}, plugins=[plugin])
    session.fix(session.describe(model))
    assert plugin.seen == []
    assert model.weight.dtype == torch.float32
    assert outcomes(session.report, "scale") == [("not_needed", "scale")]


def test_a_plugin_takes_the_place_of_the_collate_fix_and_the_health_check():
    class Replacement(fixkit.StepWatcher):
        updates = 0

        @fixkit.hookimpl
        def fixkit_wrap_collator(self):
            return sum

        @fixkit.hookimpl
        def fixkit_check_health(self):
            return self

        def after_update(self):
            self.updates += 1

    plugin, loader = Replacement(), DataLoader([1, 2], 2)
    session = fixkit.Session({"collate": False, "health": False, **QUIET}, plugins=[plugin])
    run = session.describe(nn.Linear(2, 2))
    session.wrap_loader(run, loader)
    session.watch_steps(run).after_update()
    assert (list(loader), plugin.updates) == ([3], 1)


def test_a_plugin_handed_to_a_session_gets_its_section(tmp_path):
    (tmp_path / "fixkit.yaml").write_text("Scale: {Factor: 3}")
    assert fixkit.Session(plugins=[Scale()]).config.scale.factor == 3
    with pytest.raises(fixkit.ConfigError, match=r"scale\.factor"):
        fixkit.Session({"scale": {"facter": 3}}, plugins=[Scale()])
    with pytest.raises(fixkit.ConfigError, match="Unknown key 'Scale'"):
        fixkit.Session()


def test_a_plugin_registered_later_gets_its_section_too():
    plugin, model, session = Scale(), nn.Linear(2, 2), fixkit.Session(fixkit.Config(**QUIET))
    session.plugins.register(plugin)
    session.fix(session.describe(model))
    fixkit.apply(model, {"scale": {"factor": 5}, **QUIET})
    assert plugin.seen == [2.0, 5.0]


def test_a_section_with_a_required_key_does_not_refuse_a_config_without_it():
    class Required(fixkit.Section):
        key: int

    class Plugin:
        @fixkit.hookimpl
        def fixkit_add_config(self):
            return {"required": Required}

    assert not hasattr(fixkit.Session({}, plugins=[Plugin()]).config, "required")
    assert fixkit.Session({"required": {"key": 1}}, plugins=[Plugin()]).config.required.key == 1


def test_a_plugin_that_cannot_offer_its_section_refuses_no_config():
    class Plugin:
        @fixkit.hookimpl
        def fixkit_add_config(self):
            raise ModuleNotFoundError("absent")

    with pytest.warns(UserWarning, match="absent"):
        assert fixkit.Session(QUIET, plugins=[Plugin()]).config == fixkit.Config(**QUIET)


def test_a_pickled_config_holds_no_section_that_nobody_set():
    config = fixkit.Session({"loss": False}, plugins=[Scale()]).config
    assert config.model_fields_set == {"loss"}
    assert b"Scale" not in pickle.dumps(config)
    assert pickle.loads(pickle.dumps(config)) == fixkit.Config(loss=False)


def test_a_subclass_of_config_can_declare_a_section():
    class Own(fixkit.Config):
        scale: ScaleConfig = ScaleConfig()

    config = copy.deepcopy(Own(scale={"factor": 3}, loss=False))
    assert (config.scale.factor, config.loss.enabled, Own().scale.factor) == (3, False, 2)


def test_a_misspelt_hook_of_a_handed_plugin_is_refused():
    class Plugin:
        @fixkit.hookimpl
        def fixkit_fix_modle(self, run):
            pass

    with pytest.raises(fixkit.FixkitError, match="fixkit_fix_modle"):
        fixkit.Session(plugins=[Plugin()])


def test_handed_plugins_go_with_a_pickled_session():
    session = fixkit.Session({"scale": {"factor": 3}}, plugins=[Scale(), sys.modules[__name__]])
    restored = pickle.loads(pickle.dumps(session))
    restored.fix(restored.describe(nn.Linear(2, 2)), "precision")
    assert [p.seen for p in restored.plugins.get_plugins() if isinstance(p, Scale)] == [[3.0]]
    assert restored.plugins.is_registered(sys.modules[__name__])


def test_stages_run_in_their_order_however_they_are_named():
    session, calls = fixkit.Session(QUIET), []
    session.plugins.add_hookcall_monitoring(lambda name, *_: calls.append(name), lambda *_: None)
    session.fix(session.describe(nn.Linear(2, 2)), "loss", "precision", "init")
    stages = [name for name in calls if name in STAGES.values()]
    assert stages == ["fixkit_load_weights", "fixkit_set_precision", "fixkit_chunk_loss"]


def test_a_session_knows_whether_its_config_was_given():
    session = fixkit.Session()
    assert not session.config_given
    session.config = QUIET
    assert session.config_given
    assert not session.report.settings.enabled


def test_entry_points_are_scanned_once(monkeypatch, tmp_path):
    scans, scan = [], importlib.metadata.distributions
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: scans.append(1) or scan())
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(3):
        session = pickle.loads(pickle.dumps(fixkit.Session({"loss": False})))
        assert not hasattr(session.config, "absent")
    assert len(scans) == 1
