"""The seams, and what is said of a Ludwig that is not a tested one."""

import sys

import ludwig
import pytest
from ludwig.api import LudwigModel
from ludwig.models.llm import LLM
from ludwig.utils import llm_utils
from packaging.specifiers import SpecifierSet

import fixkit
import fixkit_ludwig
from fixkit_ludwig import entry, faults, releases, seams
from tests.ludwig_plugin import tiny


def test_every_seam_is_in_place(base):
    assert seams.missing() == []
    model, _ = tiny.build(tiny.config(base("healthy")), None)
    assert seams.written_config(model)["model_type"] == "llm"
    assert hasattr(model, seams.ONLINE_TRAINER)
    assert releases.is_supported(ludwig.__version__)


@pytest.mark.parametrize(
    "version", ["0.5.1", "0.10.3", "0.10.4", "0.11.0", "0.17.9", "0.17.10", "0.17.12", "1.0.0"]
)
def test_the_check_agrees_with_the_stated_range(version):
    stated = any(version in SpecifierSet(one) for one in releases.SUPPORTED.split(" or "))
    assert releases.is_supported(version) == stated


def test_another_release_is_named_and_still_fixed(base, monkeypatch, capsys):
    monkeypatch.setattr(ludwig, "__version__", "0.11.0")
    model, report = tiny.build(tiny.config(base("falcon")), {})
    assert "0.11.0 is not supported" in " ".join(capsys.readouterr().err.split())
    tiny.train(model)
    assert "no BOS" in tiny.said(report, "fixed")


def test_another_release_is_named_when_it_rejects_the_config(monkeypatch, capsys):
    class Patched(LudwigModel):
        pass

    entry.patch_class(Patched)  # As under fixkit run.
    monkeypatch.setattr(ludwig, "__version__", "0.5.1")
    with pytest.raises(Exception, match="Invalid model type"):
        Patched({"model_type": "unknown to it", "input_features": [], "output_features": []})
    assert "0.5.1 is not supported" in " ".join(capsys.readouterr().err.split())


def test_a_missing_seam_turns_the_fixes_off_by_name(base, monkeypatch):
    monkeypatch.delattr(LLM, "_unpack_inputs")
    model, report = tiny.build(tiny.config(base("falcon")))
    assert type(model) is LudwigModel
    assert [finding.status for finding in report.findings] == 6 * ["warning"]
    assert "LLM._unpack_inputs" in tiny.said(report, "warning", "collate")
    assert releases.TESTED in tiny.said(report, "warning", "collate")


def test_a_moved_config_attribute_is_named(base):
    model, _ = tiny.build(tiny.config(base("falcon")), None)
    del model._user_config
    assert "LudwigModel._user_config" in tiny.said(fixkit.apply(model, tiny.QUIET), "warning")


def test_with_no_ludwig_the_python_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ludwig.api", None)
        patch.setattr(sys, "version_info", (3, 11, 7))
        with pytest.raises(fixkit.FixkitError, match=r"cannot be installed on this Python 3\.11"):
            fixkit_ludwig.load("model")


def test_a_fault_that_ludwig_has_lost_is_not_reported(base, monkeypatch):
    stock = llm_utils.remove_left_padding

    def needing_no_bos(ids, tokenizer):
        tokenizer.bos_token_id = -1 if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return stock(ids, tokenizer)

    assert not faults.cured()
    monkeypatch.setattr(llm_utils, "remove_left_padding", needing_no_bos)
    monkeypatch.setattr(faults, "cured", faults.cured.__wrapped__)
    model, report = tiny.build(tiny.config(base("falcon")))
    tiny.train(model)
    assert "no BOS" not in str(report)
