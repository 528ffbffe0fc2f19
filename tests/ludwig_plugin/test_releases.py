"""What the report says of a release of Ludwig that is not tested."""

import sys

import ludwig
import pytest
from ludwig.api import LudwigModel
from ludwig.utils import llm_utils
from packaging.specifiers import SpecifierSet

import fixkit
import fixkit_ludwig
from fixkit_ludwig import attach, fixed_upstream, releases
from tests.ludwig_plugin import tiny


@pytest.mark.parametrize(
    "version", ["0.5.1", "0.10.3", "0.10.4", "0.11.0", "0.17.9", "0.17.10", "0.17.12", "1.0.0"]
)
def test_the_check_agrees_with_the_stated_range(version):
    stated = any(version in SpecifierSet(one) for one in releases.SUPPORTED.split(" or "))
    assert releases.is_supported(version) == stated


def test_another_release_is_named_and_still_fixed(base, monkeypatch, capsys):
    monkeypatch.setattr(ludwig, "__version__", "0.11.0")
    model, report = tiny.build(tiny.config(base("falcon")), {})
    assert "release" in tiny.topics(report, "warning", "ludwig")
    assert "0.11.0" in capsys.readouterr().err
    tiny.train(model)
    assert "no BOS" in tiny.topics(report, "fixed")


def test_another_release_is_named_when_it_rejects_the_config(monkeypatch, capsys):
    class Patched(LudwigModel):
        pass

    attach.patch_class(Patched)  # As under fixkit run.
    monkeypatch.setattr(ludwig, "__version__", "0.5.1")
    with pytest.raises(Exception, match="Invalid model type"):
        Patched({"model_type": "unknown to it", "input_features": [], "output_features": []})
    assert "0.5.1" in capsys.readouterr().err


def test_with_no_ludwig_the_python_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ludwig.api", None)
        patch.setattr(sys, "version_info", (3, 11, 7))
        with pytest.raises(fixkit.FixkitError, match=r"cannot be installed on this Python 3\.11"):
            fixkit_ludwig.load("model")


def test_a_fault_that_ludwig_has_fixed_is_not_reported(base, monkeypatch):
    unpatched = llm_utils.remove_left_padding

    def needing_no_bos(ids, tokenizer):
        tokenizer.bos_token_id = -1 if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        return unpatched(ids, tokenizer)

    assert not fixed_upstream.obsolete_findings()
    monkeypatch.setattr(llm_utils, "remove_left_padding", needing_no_bos)
    model, report = tiny.build(tiny.config(base("falcon")))
    tiny.train(model)
    assert "no BOS" not in {finding.topic for finding in report.findings}
