"""Scripts with more than one model, or more than one load: which weights end up where."""

import copy

import pytest
import torch
from torch import nn

import fixkit
from tests.core.init.models import Tiny, on_meta, said, same
from tests.core.init.test_plugin import run_init

FSDP = {"sharding": "fsdp", "training": True}


@pytest.fixture
def config(reference):
    torch.save(reference.state_dict(), "base.pt")
    return {"init": {"weights": "base.pt"}}


def trained(model):
    result = copy.deepcopy(model)
    result.body[0].weight.data += 1e-4
    return result


def teacher():
    return Tiny().requires_grad_(False)


@pytest.mark.parametrize("training", [True, False, None])
def test_a_reloaded_result_keeps_its_weights(reference, config, training):
    run_init(Tiny(), config, training=training)
    model = trained(reference)
    assert "Kept them" in said(run_init(model, config, training=training), "warning")
    run_init(model, config, training=True)
    assert same(model, trained(reference))


def test_a_reloaded_result_keeps_a_head_that_the_source_lacks(config):
    config["init"]["initialize"] = "score.*"
    first = Tiny()
    first.score = nn.Linear(8, 2)
    run_init(first, config, training=True)
    second = copy.deepcopy(first)
    run_init(second, config, training=True)
    assert torch.equal(second.score.weight, first.score.weight)


def test_related_weights_are_overwritten_with_a_warning_in_each_trial():
    reference = Tiny(tied=False)
    torch.save(reference.state_dict(), "tuned.pt")
    config = {"init": {"weights": "tuned.pt"}}
    for dtype in (torch.bfloat16, torch.float32):
        model = trained(reference).to(dtype)
        model.head.reset_parameters()  # A new head is another in each build.
        findings = run_init(model, config, training=True)
        assert "one was trained from the other" in said(findings, "warning")
    assert same(model, reference)


def test_the_sources_own_weights_raise_no_alarm_in_any_dtype(reference, config):
    for dtype in (torch.bfloat16, torch.float32):
        model = copy.deepcopy(reference).to(dtype)
        assert not said(run_init(model, config, training=True), "warning")


@pytest.mark.parametrize("training", [True, False])
def test_a_new_model_for_a_checkpoint_raises_no_alarm(reference, config, training):
    run_init(Tiny(), config, training=True)
    model = Tiny()
    assert not said(run_init(model, config, training=training, resuming=True), "warning")
    assert same(model, reference)


@pytest.mark.parametrize("shared", [nn.CrossEntropyLoss, teacher])
@pytest.mark.parametrize("build", [Tiny, on_meta])
def test_each_trial_is_loaded_though_they_share_a_part(reference, config, shared, build):
    part = shared()
    before = copy.deepcopy(part.state_dict())
    for _ in range(2):
        model = nn.ModuleDict({"student": build(), "part": part})
        run_init(model, config, training=True)
        assert same(model.student, reference)
    torch.testing.assert_close(part.state_dict(), before)


def test_a_model_that_is_built_again_in_its_wrapper_is_loaded(reference, config):
    wrapper = nn.ModuleDict()
    for _ in range(2):
        wrapper["model"] = Tiny()
        run_init(wrapper, config, training=True)
        assert same(wrapper.model, reference)


def test_parts_that_join_a_loaded_model_keep_their_values(reference, config):
    model = nn.ModuleDict({"model": Tiny()})
    run_init(model, config, training=True)
    model["average"] = trained(reference)
    model["head"] = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    assert not said(run_init(model, config, training=True), "warning")
    assert same(model.average, trained(reference))
    model["rival"] = Tiny()
    assert "rival joined the model" in said(run_init(model, config, training=True), "warning")


def test_a_teacher_that_is_built_before_the_student_is_left(reference, config):
    model = nn.ModuleDict({"teacher": teacher()})
    before = copy.deepcopy(model.teacher)
    run_init(model, config, materializes=True, **FSDP)
    model["student"] = Tiny()
    run_init(model, config, materializes=True, **FSDP)
    assert same(model.teacher, before)
    assert same(model.student, reference)


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, fixkit.load_weights])
def test_the_scripts_load_after_its_own_to_empty_stands(reference, load):
    model = on_meta()
    model.steps = torch.tensor(0)  # accelerate's init_empty_weights leaves buffers in memory.
    run_init(model, materializes=True, **FSDP)
    model.to_empty(device="cpu")
    load(model, reference.state_dict())
    run_init(model, materializes=True, **FSDP)
    assert model.steps == reference.steps
    assert same(model, reference)
    assert not any(module._load_state_dict_pre_hooks for module in model.modules())


def test_a_teacher_that_is_not_frozen_stops_with_the_remedy(config):
    with pytest.raises(fixkit.FixkitError, match=r"nothing for teacher.*requires_grad_"):
        run_init(nn.ModuleDict({"model": Tiny(), "teacher": Tiny()}), config)


@pytest.mark.parametrize("build", [teacher, lambda: Tiny(vocabulary=20).eval()])
def test_a_teacher_that_gets_the_students_config_is_left(config, build):
    run_init(Tiny(), config)
    before = copy.deepcopy(model := build())
    assert "as a teacher's" in said(run_init(model, config), "warning")
    assert same(model, before)


def test_memory_that_still_holds_an_earlier_trial_is_not_taken_for_its_result(reference, config):
    """As in Composer under FSDP1: a tied head is set from the embedding, and is never emptied."""
    run_init(Tiny(), config, training=True)
    model = on_meta()
    run_init(model, config, materializes=True, **FSDP)
    for module in model.modules():
        if module is not model.head:
            module.to_empty(device="cpu", recurse=False)
    model.head.weight = model.embed.weight
    model.head.weight.data.copy_(reference.head.weight + 1e-4)
    run_init(model, config, **FSDP)
    assert same(model, reference)
