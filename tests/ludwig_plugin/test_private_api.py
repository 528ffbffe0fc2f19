"""Fails, with the name, when Ludwig moves something private that the plugin uses."""

import ludwig
from ludwig.api import LudwigModel
from ludwig.models.llm import LLM

import fixkit
from fixkit_ludwig import private_api, releases
from tests.ludwig_plugin import tiny


def test_every_private_name_is_in_place(base):
    assert private_api.missing() == []
    model, _ = tiny.build(tiny.config(base("healthy")), None)
    assert private_api.user_config(model)["model_type"] == "llm"
    assert hasattr(model, private_api.ONLINE_TRAINER)
    assert releases.is_supported(ludwig.__version__)


def test_a_missing_name_turns_the_fixes_off_by_name(base, monkeypatch):
    monkeypatch.delattr(LLM, "_unpack_inputs")
    model, report = tiny.build(tiny.config(base("falcon")))
    assert type(model) is LudwigModel
    assert [finding.status for finding in report.findings] == 6 * ["warning"]
    assert "LLM._unpack_inputs" in tiny.messages(report, "warning", "collate")
    assert releases.TESTED in tiny.messages(report, "warning", "collate")


def test_a_moved_config_attribute_is_named(base):
    model, _ = tiny.build(tiny.config(base("falcon")), None)
    del model._user_config
    assert "LudwigModel._user_config" in tiny.messages(fixkit.apply(model, tiny.QUIET), "warning")
