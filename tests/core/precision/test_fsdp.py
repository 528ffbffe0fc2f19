"""Before FSDP wraps a model, the upcast must leave it with one dtype."""

import torch

import fixkit
from fixkit.fixes.precision.plugin import fixkit_set_precision, fixkit_watch_steps
from tests.core.health.loop import outcome
from tests.core.precision.models import dtypes, tiny


def before_fsdp(model):
    run = fixkit.Run(
        model=model, config=fixkit.Config(), report=fixkit.Report(), training=True, sharding="fsdp"
    )
    fixkit_set_precision(run)
    return run


def test_a_meta_model_is_upcast_and_stays_meta():
    model = tiny().to("meta")
    assert [finding.status for finding in before_fsdp(model).report.findings] == ["fixed"]
    assert dtypes(model) == {torch.float32}
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_small_frozen_part_is_upcast_too():
    model = tiny("blocks")
    (finding,) = before_fsdp(model).report.findings
    assert outcome(finding) == ("fixed", "precision", "")
    assert "592 frozen" in finding.done
    assert dtypes(model) == {torch.float32}


def test_a_large_frozen_part_keeps_everything_in_fp16():
    model = tiny("head")
    (finding,) = before_fsdp(model).report.findings
    assert outcome(finding) == ("warning", "precision", "left in fp16")
    assert dtypes(model) == {torch.float16}
    assert "one dtype" in finding.seen  # The reasons for a skip have one topic.


def test_an_fp32_adapter_in_a_bf16_model_is_explained_before_fsdp_can_refuse_it(capsys):
    model = tiny("head").bfloat16()
    model.head.float()
    run = before_fsdp(model)
    (finding,) = run.report.findings
    assert outcome(finding) == ("not_needed", "precision", "dtypes of a unit")
    assert "embed.weight is bf16 and head.weight is fp32" in finding.seen
    assert "autocast_adapter_dtype" in "".join(capsys.readouterr())
    fixkit_watch_steps(run)  # Training starts, so the units were uniform.
    assert [finding.status for finding in run.report.findings] == ["not_needed"]
