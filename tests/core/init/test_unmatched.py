"""Loads with strict=False that leave out what they were meant to load."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import fixkit


def network(seed):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 6))
    return nn.ModuleDict({"body": body, "head": nn.Linear(6, 3)})


def saved(rename=lambda key: key):
    return {rename(key): value for key, value in network(1).state_dict().items()}


def warned(model, **init):
    report = fixkit.apply(model, {"report": False, "init": init})
    return " ".join(f.message for f in report.findings if f.status == "warning")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: saved("_orig_mod.{}".format), "Remove the prefix '_orig_mod.'"),
        (lambda: saved("module.model.{}".format), "Remove the prefix 'module.model.'"),
        (lambda: network(1).body.state_dict(), "Add the prefix 'body.'"),
        (lambda: saved(lambda key: key.replace("body.", "body.module.")), "'body.module.0.weight'"),
        (lambda: saved(lambda key: key.replace(".", "/")), "loaded nothing"),
        (lambda: {"state_dict": saved("net.{}".format), "epoch": 3}, "checkpoint['state_dict']"),
        (dict, "is empty"),
    ],
)
def test_a_load_that_misses_is_named(launch, source, cause):
    model = network(0)
    unpatched = model.load_state_dict(source(), strict=False)
    assert torch.equal(model.body[0].weight, network(0).body[0].weight)

    launch()
    assert model.load_state_dict(source(), strict=False) == unpatched
    assert cause in warned(model.half().float())
    assert "has its weights" not in str(fixkit.apply(model))


@pytest.mark.parametrize(
    "source",
    [
        saved,
        lambda: saved(lambda key: key.replace("head", "old_head")),
        lambda: {key: value for key, value in saved().items() if "head" in key},
        lambda: saved() | saved("ema.{}".format),
        lambda: {"lm_head.weight": torch.ones(6, 6)},
        lambda: {f"module.{key}": value for key, value in network(0).state_dict().items()},
    ],
)
def test_a_partial_load_is_no_fault(launch, source):
    launch()
    model = network(0)
    model.load_state_dict(source(), strict=False)
    assert warned(model) == ""


@pytest.mark.parametrize("way", ["load_state_dict", "copy"])
def test_a_first_try_that_is_made_good_is_no_fault(launch, way):
    launch()
    model = network(0)
    model.load_state_dict(saved("module.{}".format), strict=False)
    if way == "copy":
        for name, parameter in model.named_parameters():
            parameter.data.copy_(saved()[name])
    else:
        model.load_state_dict(saved())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.body(torch.ones(4))
    assert warned(model) == ""


def test_with_no_trainer_the_first_forward_pass_warns_once(launch):
    launch()
    model = network(0)
    model.load_state_dict(saved("module.{}".format), strict=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other.body(torch.ones(4)), network(0).body(torch.ones(4)))
    with pytest.warns(UserWarning, match="Remove the prefix 'module.'") as caught:
        model.head(model.body(torch.ones(4)))
    assert len(caught) == 1
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_the_check_can_be_turned_off(launch):
    launch()
    model = network(0)
    model.load_state_dict(saved("module.{}".format), strict=False)
    assert warned(model, check_loads=False) == ""
