import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fixkit
from fixkit import FixkitError
from tests.core.init.models import (
    LOADED,
    Tiny,
    emptied,
    on_meta,
    rows,
    run_init,
    same,
)


def test_a_healthy_model_is_left_alone(reference):
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    assert [f.status for f in run_init(reference, optimizers=[optimizer])] == ["not_needed"]


def test_weights_are_loaded_once_even_under_a_new_wrapper(reference):
    model, config = on_meta(), {"init": {"weights": reference.state_dict()}}
    assert LOADED in rows(run_init(model, config), "fixed")
    assert same(model, reference)
    model.embed.weight.data.fill_(2)
    for module in (model, nn.Sequential(model)):
        assert LOADED in rows(run_init(module, config), "fixed")
    findings = run_init(model, {"init": {"weights": "b.pt"}})
    assert rows(findings, "warning") == [("init.weights", f"source: {Path('b.pt').absolute()}")]
    assert (model.embed.weight == 2).all()


def test_it_waits_for_an_adapter_that_will_call_again(reference):
    model, config = on_meta(), {"init": {"weights": reference.state_dict()}}
    assert not run_init(model, config, called_again=["init"])
    assert model.embed.weight.is_meta
    run_init(model, config, called_again=["precision"])
    assert same(model, reference)


def test_a_companion_does_not_get_the_main_models_weights(reference):
    model = Tiny()
    run_init(model, {"init": {"weights": reference.state_dict()}}, name="teacher")
    assert not same(model, reference)


@pytest.mark.parametrize(
    "facts", [{}, {"training": True}, {"resuming": True}, {"sharding": "fsdp"}]
)
def test_a_meta_model_stops(facts):
    with pytest.raises(FixkitError, match=r"meta device.*init\.weights"):
        run_init(on_meta(), **facts)


def test_fsdp_may_fill_a_meta_model_later():
    assert rows(run_init(on_meta(), sharding="fsdp", rank=1), "not_needed")
    assert rows(run_init(on_meta(), sharding="fsdp", resuming=True), "warning")


def test_assign_is_repaired(reference):
    model = on_meta()
    model.load_state_dict(reference.state_dict(), assign=True)
    assert model.rotary.inv_freq.is_meta
    assert model.head.weight is not model.embed.weight
    findings = run_init(model, {"init": {"repair": False}})
    assert rows(findings, "warning") == [("init.weights", "on meta")]
    assert ("init.repair", "buffers recomputed: rotary.inv_freq") in rows(run_init(model), "fixed")
    assert model.head.weight is model.embed.weight
    assert same(model, reference)


@pytest.mark.parametrize("build", [on_meta, Tiny])
def test_a_stale_optimizer_stops(reference, build):
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.load_state_dict(reference.state_dict(), assign=True)
    with pytest.raises(FixkitError, match="no longer the model's"):
        run_init(model, optimizers=[optimizer])
    run_init(model, {"init": {"check_optimizer": False}}, optimizers=[optimizer])


def test_an_optimizer_follows_a_restored_tie(reference):
    model = emptied()
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.1)
    findings = run_init(
        model, {"init": {"weights": reference.state_dict()}}, optimizers=[optimizer]
    )
    assert ("init.check_optimizer", "") in rows(findings, "fixed")
    assert optimizer.param_groups[0]["params"][0] is model.head.weight


@pytest.mark.parametrize("order", [1, -1])
def test_a_frozen_teacher_beside_the_student_is_left(reference, order):
    teacher, config = Tiny().requires_grad_(False), {"init": {"weights": reference.state_dict()}}
    before = teacher.embed.weight.clone()
    model = nn.ModuleDict([("student", on_meta()), ("teacher", teacher)][::order])
    assert rows(run_init(model, config), "warning") == [("init.weights", "frozen: teacher")]
    assert same(model.student, reference)
    assert torch.equal(teacher.embed.weight, before)
    model = nn.ModuleDict({"student": on_meta(), "teacher": on_meta().requires_grad_(False)})
    with pytest.raises(FixkitError, match="cannot be found"):
        run_init(model, config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_master_copies_are_left_alone(dtype):
    model = Tiny().to(dtype)
    masters = [nn.Parameter(p.detach().float().clone()) for p in model.parameters()]
    assert not rows(run_init(model, optimizers=[torch.optim.SGD(masters, lr=0.1)]), "warning")


@pytest.mark.parametrize(
    ("typed", "is_path"),
    [("w.safetensors", True), ("saved", True), ("saved/later", True), ("someone/model", False)],
)
def test_a_path_is_relative_to_the_config_file(tmp_path, typed, is_path):
    Path("configs/saved").mkdir(parents=True)
    Path("configs/run.yaml").write_text(f"init: {{weights: {typed}, initialize: score.*}}")
    settings = fixkit.load_config("configs/run.yaml").init
    assert settings.weights == (tmp_path / "configs" / typed if is_path else typed)
    assert settings.initialize == ("score.*",)


@pytest.mark.parametrize(
    ("text", "overwrite", "module"),
    [
        ("{}", None, None),
        ("{overwrite: null, module: null}", None, None),
        ("{overwrite: true, module: student}", True, "student"),
        ("{Overwrite: no, module: models.0}", False, "models.0"),
        ("{overwrite: 'false', module: 1}", False, "1"),
    ],
)
def test_overwrite_and_module_are_read_from_yaml(text, overwrite, module):
    Path("run.yaml").write_text(f"init: {text}")
    settings = fixkit.load_config("run.yaml").init
    assert settings.overwrite is overwrite
    assert settings.module == module


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("weights", value) for value in (3, "", True)],
        *[("module", value) for value in ("", " ", True, 1.5, ["student"])],
        *[("overwrite", value) for value in ("sometimes", 2, [True])],
    ],
)
def test_a_bad_value_is_a_config_error(key, value):
    with pytest.raises(fixkit.ConfigError, match=rf"init\.{key}"):
        fixkit.load_config({"init": {key: value}})


@pytest.mark.slow
def test_the_entry_module_and_the_config_need_no_torch():
    code = "import sys, fixkit; fixkit.Config().init; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_what_is_trained_may_lie_outside_a_frozen_model(reference):
    optimizer = torch.optim.SGD([nn.Parameter(torch.randn_like(reference.embed.weight))], lr=0.1)
    assert not rows(run_init(reference.requires_grad_(False), optimizers=[optimizer]), "warning")
    with pytest.raises(FixkitError, match="no longer the model's"):
        run_init(reference.requires_grad_(True), optimizers=[optimizer])
