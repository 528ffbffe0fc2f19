"""Scripts with more than one model, or more than one load: which weights end up where."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fixkit
from tests.core.init.models import (
    LOADED,
    OVERWRITE,
    Tiny,
    message,
    on_meta,
    rows,
    run_init,
    same,
)

FSDP = {"sharding": "fsdp", "training": True}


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
    assert rows(run_init(model, config, training=training), "warning") == [OVERWRITE]
    run_init(model, config, training=True)
    assert same(model, trained(reference))


def wide(seed, vocabulary=100):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Embedding(vocabulary, 64, padding_idx=0),
        *(nn.Linear(64, 64) for _ in range(3)),
        nn.Linear(64, vocabulary, bias=False),
    )


def trained_far(model):
    for parameter in model.parameters():
        parameter.data += 4 * parameter.std() * torch.randn_like(parameter)


def cast_to_bf16(model):
    trained_far(model)
    model.bfloat16()


def decay(model):
    for parameter in model.parameters():
        parameter.data = 0.7 * parameter + 0.1 * parameter.std() * torch.randn_like(parameter)


def merge_lora(model):
    for layer in model[1:4]:
        layer.weight.data += torch.randn(64, 2) @ torch.randn(2, 64) / 10


def replace_the_head(model):
    model[4].reset_parameters()


def train_one_token(model):
    model[0].weight.data[-1] += 0.01  # Beyond the values that are sampled.


def grow_the_embeddings(model):
    for layer in (model[0], model[4]):
        layer.weight = nn.Parameter(torch.cat([layer.weight, torch.randn(3, 64)]))


@pytest.mark.parametrize(
    "change",
    [
        trained_far,
        decay,
        cast_to_bf16,
        merge_lora,
        replace_the_head,
        train_one_token,
        grow_the_embeddings,
    ],
)
@pytest.mark.parametrize("first", [0, 1], ids=["from the source", "from other values"])
def test_every_kind_of_result_is_kept(change, first):
    torch.save(wide(0).state_dict(), "base.pt")
    config = {"init": {"weights": "base.pt"}}
    run_init(wide(first), config, training=True)
    change(result := wide(0))
    before = copy.deepcopy(result.state_dict())
    assert rows(run_init(result, config, training=True), "warning") == [OVERWRITE]
    assert_close(result.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("seeds", [(1, 2, 3), (1, 1, 1), (0, 0, 0)])
def test_each_trial_of_a_sweep_is_loaded_with_no_warning(seeds):
    torch.save(wide(0).state_dict(), "base.pt")
    for seed in seeds:
        findings = run_init(model := wide(seed), {"init": {"weights": "base.pt"}}, training=True)
        assert {finding.status for finding in findings} == {"fixed"}
        assert_close(model.state_dict(), wide(0).state_dict(), rtol=0, atol=0)
        trained_far(model)


def test_a_trial_with_the_seed_that_the_source_was_pretrained_from_is_loaded():
    trained_far(source := wide(42))
    torch.save(source.state_dict(), "base.pt")
    for seed in (41, 42, 43):
        findings = run_init(model := wide(seed), {"init": {"weights": "base.pt"}}, training=True)
        assert rows(findings, "warning") == [OVERWRITE] * (seed == 42)
        assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_trained_head_on_the_sources_body_is_kept_in_any_dtype(dtype):
    torch.save(wide(0).state_dict(), "base.pt")
    config = {"init": {"weights": "base.pt", "initialize": "5.*"}}
    run_init(model := wide(0).append(nn.Linear(100, 2)).to(dtype), config, training=True)
    model[5].weight.data += 1
    run_init(result := copy.deepcopy(model), config, training=True)
    assert_close(result.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_state_dict_is_one_source_for_as_long_as_it_lives(reference):
    config = {"init": {"weights": reference.state_dict()}}
    run_init(Tiny(), config, training=True)
    run_init(result := trained(reference), config, training=True)
    assert same(result, trained(reference))
    del config
    run_init(model := trained(reference), {"init": {"weights": reference.state_dict()}})
    assert same(model, reference)


def test_a_model_that_is_only_evaluated_is_loaded_once_it_is_trained(reference, config):
    run_init(model := Tiny(), config, training=False)
    run_init(other := Tiny(), config, training=False)
    assert same(other, reference)
    run_init(model, config, training=True)
    before = copy.deepcopy(later := Tiny())
    assert rows(run_init(later, config, training=False), "warning") == [OVERWRITE]
    assert same(later, before)
    assert not rows(run_init(later, config, training=True), "warning")
    assert same(later, reference)


def test_a_model_too_small_to_compare_is_loaded_with_a_warning():
    torch.save(source := nn.Linear(2, 2).state_dict(), "base.pt")
    for expected in ([], [OVERWRITE]):
        findings = run_init(model := nn.Linear(2, 2), {"init": {"weights": "base.pt"}})
        assert rows(findings, "warning") == expected
        assert_close(model.state_dict(), source)


@pytest.mark.parametrize("build", [trained, lambda _: teacher()], ids=["result", "teacher"])
def test_overwrite_true_replaces_any_values_once(reference, config, build):
    Path("fixkit.yaml").write_text("init: {weights: base.pt, overwrite: true}")
    run_init(Tiny(), "fixkit.yaml", training=True)
    model = build(reference)
    assert not rows(run_init(model, "fixkit.yaml"), "warning")
    assert same(model, reference)
    model.embed.weight.data.fill_(2)
    run_init(model, "fixkit.yaml", training=True)
    assert (model.embed.weight == 2).all()


def test_the_remedy_of_the_warning_works_on_the_same_model(reference, config):
    run_init(Tiny(), config, training=True)
    report = fixkit.apply(model := trained(reference), config)
    assert "init.overwrite: true" in message(report.findings, "warning", *OVERWRITE)
    fixkit.apply(model, {"init": {**config["init"], "overwrite": True}})
    assert not rows(report.findings, "warning")
    assert same(model, reference)


def test_overwrite_false_loads_only_a_model_with_no_values(reference, config, launch):
    Path("fixkit.yaml").write_text("init: {weights: base.pt, overwrite: false}")
    for model in (Tiny(), trained(reference)):
        before, session = copy.deepcopy(model), fixkit.Session("fixkit.yaml")
        for _ in range(2):
            session.fix(session.describe(model, training=True), "init")
        session.watch_steps(session.describe(model, training=True))
        assert OVERWRITE in rows(session.report.findings, "not_needed")
        assert same(model, before)
    launch()
    beside_a_teacher = nn.ModuleDict({"student": on_meta(), "teacher": teacher()})
    for model in (on_meta(), on_meta().to_empty(device="cpu"), beside_a_teacher):
        assert LOADED in rows(run_init(model, "fixkit.yaml"), "fixed")
        assert same(getattr(model, "student", model), reference)


def test_overwrite_false_loads_over_the_frameworks_initialiser(reference, config):
    config["init"]["overwrite"] = False
    run_init(model := on_meta(), config, materializes=True, **FSDP)
    model.to_empty(device="cpu").body[0].reset_parameters()
    run_init(model, config, **FSDP)
    assert same(model, reference)


@pytest.mark.parametrize("overwrite", [False, None])
@pytest.mark.parametrize("assign", [False, True])
def test_what_the_script_loads_before_the_framework_counts(reference, config, overwrite, assign):
    run_init(Tiny(), config, training=True)
    config["init"]["overwrite"] = overwrite
    own = trained(reference) if overwrite is None else Tiny()
    run_init(model := on_meta(), config, materializes=True, **FSDP)
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        own.state_dict(), assign=assign
    )
    run_init(model, config, **FSDP)
    assert same(model, own)


def test_overwrite_false_stops_a_model_that_has_only_some_values(reference, config):
    model = Tiny()
    model.body[0] = nn.Linear(8, 8, device="meta")
    run_init(kept := copy.deepcopy(model), {"init": {**config["init"], "overwrite": False}})
    with pytest.raises(fixkit.FixkitError, match=r"meta device.*body\.0\.weight"):
        same(kept, reference)
    run_init(model, config)
    assert same(model, reference)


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
        assert "init.overwrite: false" in message(findings, "warning", *OVERWRITE)
    assert same(model, reference)


def test_the_sources_own_weights_raise_no_alarm_in_any_dtype(reference, config):
    for dtype in (torch.bfloat16, torch.float32):
        model = copy.deepcopy(reference).to(dtype)
        assert not rows(run_init(model, config, training=True), "warning")


@pytest.mark.parametrize("training", [True, False])
def test_a_new_model_for_a_checkpoint_raises_no_alarm(reference, config, training):
    run_init(Tiny(), config, training=True)
    model = Tiny()
    assert not rows(run_init(model, config, training=training, resuming=True), "warning")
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
    assert_close(part.state_dict(), before)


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
    assert not rows(run_init(model, config, training=True), "warning")
    assert same(model.average, trained(reference))
    model["rival"] = Tiny()
    findings = run_init(model, config, training=True)
    assert rows(findings, "warning") == [("init.weights", "added: rival")]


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
    with pytest.raises(fixkit.FixkitError, match=r"teacher.*requires_grad_.*init.module: model"):
        run_init(nn.ModuleDict({"model": Tiny(), "teacher": Tiny()}), config)


@pytest.mark.parametrize("build", [teacher, lambda: Tiny(vocabulary=20).eval()])
def test_a_teacher_that_gets_the_students_config_is_left(config, build):
    run_init(Tiny(), config)
    before = copy.deepcopy(model := build())
    assert rows(run_init(model, config), "warning") == [OVERWRITE]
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
