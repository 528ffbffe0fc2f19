"""``init.module``: the weights go to one submodule, and the rest is left alone."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fixkit
from fixkit import FixkitError
from tests.core.init.models import (
    OVERWRITE,
    Tiny,
    emptied,
    on_meta,
    rows,
    run_init,
    same,
)

FSDP = {"sharding": "fsdp", "training": True}


def naming(module, **more):
    return {"init": {"weights": "base.pt", "module": module, **more}}


def pair(student, teacher=None):
    return nn.ModuleDict({"teacher": teacher or Tiny(), "student": student})


@pytest.mark.parametrize("build", [Tiny, on_meta, emptied])
@pytest.mark.parametrize("frozen", [False, True])
def test_only_the_submodule_is_loaded(reference, config, build, frozen):
    Path("fixkit.yaml").write_text("init:\n  weights: base.pt\n  module: student\n")
    model = pair(build(), Tiny().requires_grad_(not frozen))
    before = copy.deepcopy(model.teacher)
    assert not rows(fixkit.apply(model).findings, "warning")
    assert same(model.student, reference)
    assert model.student.head.weight is model.student.embed.weight
    assert same(model.teacher, before)


def test_a_frozen_submodule_can_be_the_one(reference, config):
    model = pair(Tiny(), on_meta().requires_grad_(False))
    run_init(model, naming("teacher"), training=True)
    assert same(model.teacher, reference)
    assert not same(model.student, reference)


def test_the_rule_holds_for_the_submodule(reference, config):
    model = pair(Tiny())
    for _ in range(2):
        model["student"] = Tiny()
        assert not rows(run_init(model, naming("student"), training=True), "warning")
        assert same(model.student, reference)
    model.student.body[0].weight.data += 0.01
    assert not rows(run_init(model, naming("student"), training=True), "warning")
    result = copy.deepcopy(model)
    assert rows(run_init(result, naming("student"), training=True), "warning") == [OVERWRITE]
    assert same(result.student, model.student)
    assert not same(model.student, reference)


@pytest.mark.parametrize("name", ["models.1", "_orig_mod.models.1._checkpoint_wrapped_module"])
def test_wrappers_are_ignored(reference, config, name):
    models = nn.ModuleList([Tiny(), checkpoint_wrapper(on_meta())])
    compiled = nn.ModuleDict({"_orig_mod": models})  # As torch.compile holds it.
    run_init(nn.ModuleDict({"models": compiled}), naming(name))
    assert same(models[1], reference)
    assert not same(models[0], reference)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_the_source_may_be_the_whole_models(reference, prefix):
    torch.save(pair(reference).state_dict(prefix=prefix), "base.pt")
    before = copy.deepcopy(model := pair(Tiny()))
    assert not rows(run_init(model, naming("student")), "warning")
    assert same(model.student, reference)
    assert same(model.teacher, before.teacher)


@pytest.mark.parametrize("training", [False, None])
def test_a_later_model_that_is_not_trained_needs_no_such_submodule(config, training):
    before = copy.deepcopy(other := Tiny().eval())
    with pytest.raises(FixkitError, match=r"init\.module"):
        run_init(other, naming("student"), training=training)
    run_init(pair(Tiny()), naming("student"), training=True)
    findings = run_init(other, naming("student"), training=training)
    assert rows(findings, "warning") == [("init.module", "weights left")]
    assert same(other, before)


@pytest.mark.parametrize("pattern", ["score.*", "student.score.*"])
def test_initialize_may_start_at_the_submodule(config, pattern):
    model = pair(on_meta())
    model.student.score = nn.Linear(8, 2, device="meta")
    run_init(model, naming("student", initialize=pattern))
    assert 0 < model.student.score.weight.abs().max() < 1


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("studnet", "student"), ("rotary", "teacher.rotary"), ("xyz", "teacher, student")],
)
@pytest.mark.parametrize("facts", [{}, {"materializes": True, **FSDP}])
def test_an_unknown_name_lists_the_nearest_and_changes_nothing(config, name, nearest, facts):
    model = pair(on_meta())
    with pytest.raises(FixkitError, match=rf"init\.module is '{name}'.* are {nearest}"):
        run_init(model, naming(name), **facts)
    assert model.student.embed.weight.is_meta
    assert "to_empty" not in vars(model)


def test_the_rest_must_not_stay_on_meta(config):
    model = pair(Tiny(), on_meta())
    assert ("init.weights", "on meta") in rows(run_init(model, naming("student")), "warning")
    with pytest.raises(FixkitError, match=r"meta device.*teacher\.embed\.weight"):
        same(model.teacher, model.student)


def test_a_submodule_that_is_built_later_is_waited_for(reference, config):
    model = nn.ModuleDict()
    run_init(model, naming("student"))
    model["teacher"] = Tiny().requires_grad_(False)
    run_init(model, naming("student"), materializes=True, **FSDP)
    session = fixkit.Session(naming("student"))
    with pytest.raises(FixkitError, match=r"init\.module"):
        session.watch_steps(session.describe(model, **FSDP))
    model["student"] = on_meta()
    run_init(model, naming("student"), materializes=True, **FSDP)
    model.student.to_empty(device="cpu")
    run_init(model, naming("student"), **FSDP)
    assert same(model.student, reference)


def test_a_later_wrapper_may_change_its_name(config):
    run_init(model := pair(Tiny()), naming("student"))
    assert not rows(run_init(nn.Sequential(model), naming("student")), "warning")
    with pytest.raises(FixkitError, match=r"init\.module"):
        run_init(model, naming("studnet"))


def test_only_companions_that_are_copies_get_the_weights(reference, config):
    model = pair(Tiny())
    whole, student, other = copy.deepcopy(model), copy.deepcopy(model.student), pair(Tiny())
    companions = [("whole", whole), ("student", student), ("other", other)]
    run_init(model, naming("student"), companions=companions)
    assert same(whole.student, reference)
    assert same(whole.teacher, model.teacher)
    assert same(student, reference)
    assert not same(other.student, reference)
