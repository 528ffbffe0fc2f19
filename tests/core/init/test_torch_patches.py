import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from fixkit import FixkitError
from tests.core.init.models import (
    IDS,
    Forgetful,
    Tiny,
    message,
    on_meta,
    rows,
    run_init,
    same,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta")


def test_without_fixkit_the_load_does_nothing(reference):
    model = on_meta()
    assert "All keys matched" in str(model.load_state_dict(reference.state_dict()))
    assert model.embed.weight.is_meta


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize("absent", ["", "head.weight"])
def test_the_load_takes_effect(reference, launch, assign, empty, absent):
    state = without(reference.state_dict(), absent)
    expected = Tiny().load_state_dict(state, strict=not absent)
    launch()
    launch()
    model = on_meta().to_empty(device="cpu") if empty else on_meta()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    attributes = set(vars(model))
    state = {key: value.clone() for key, value in state.items()}
    assert model.load_state_dict(state, strict=not absent, assign=assign) == expected
    assert same(model, reference)
    assert model.head.weight is model.embed.weight
    assert (model.body[0].bias.data_ptr() == state["body.0.bias"].data_ptr()) == assign
    assert set(vars(model)) == attributes

    findings = run_init(nn.Sequential(model), optimizers=[optimizer])
    assert {finding.status for finding in findings} == {"fixed"}
    for trained, step in (
        (model, optimizer),
        (reference, torch.optim.SGD(reference.parameters(), 0.1)),
    ):
        trained(IDS).square().mean().backward()
        step.step()
    assert same(model, reference)


@pytest.mark.parametrize("change", [{"body.0.bias": torch.ones(3)}, {"extra": torch.ones(1)}])
def test_errors_are_torchs_own(reference, launch, change):
    state = reference.state_dict() | change
    with pytest.raises(RuntimeError) as unpatched:
        Tiny().load_state_dict(state)
    launch()
    model = on_meta()
    with pytest.raises(RuntimeError) as ours:
        model.load_state_dict(state)
    assert str(ours.value) == str(unpatched.value)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_piece_by_piece(reference, launch):
    launch()
    model = on_meta()
    model.body.load_state_dict(reference.body.state_dict())
    model.load_state_dict({"steps": reference.steps}, strict=False)
    run_init(model)
    with pytest.raises(FixkitError, match=r"1 tensor on the meta device.*embed\.weight"):
        model(IDS)
    model.embed.load_state_dict(reference.embed.state_dict())
    findings = run_init(model)
    assert "6 tensors" in message(findings, "fixed", "init.load_into_meta", "load_state_dict")
    assert same(model, reference)


def test_a_hook_that_renames_keys_still_works(launch):
    launch()
    model = nn.Linear(2, 2, bias=False, device="meta")
    model._register_load_state_dict_pre_hook(lambda state, *_: state.update(weight=state.pop("w")))
    with torch.inference_mode():
        model.load_state_dict({"w": torch.ones(2, 2)})
    assert model.weight.sum() == 4
    assert not model.weight.is_inference()


def test_to_empty_after_the_load_keeps_the_weights(reference, launch):
    launch()
    model = on_meta()
    model.load_state_dict(reference.state_dict())
    model.to_empty(device="cpu")
    assert same(model, reference)
    assert not rows(run_init(model), "warning")


def test_what_the_script_writes_after_to_empty_wins(reference, launch):
    launch()
    model = on_meta().to_empty(device="cpu")
    model.rotary.inv_freq.fill_(0.5)
    model.load_state_dict(reference.state_dict())
    assert (model.rotary.inv_freq == 0.5).all()


def test_what_to_empty_leaves_is_named(reference, launch):
    launch()
    model = on_meta().to_empty(device="cpu")
    model.load_state_dict(without(reference.state_dict(), "body.1.bias"), strict=False)
    assert rows(run_init(model), "warning") == [("init.repair", "empty: body.1.bias")]
    findings = run_init(on_meta(Forgetful).to_empty(device="cpu"))
    assert ("init.repair", "buffers unknown: table") in rows(findings, "warning")


def test_a_model_in_memory_gets_the_unpatched_load(reference, launch):
    launch()
    model = Tiny()
    old = model.embed.weight
    model.load_state_dict(reference.state_dict(), assign=True)
    assert model.embed.weight is not old
    assert model.head.weight is not model.embed.weight


@pytest.mark.parametrize("config", ["init: false", "init: {load_into_meta: false}"])
def test_it_can_be_turned_off(reference, launch, config):
    Path("fixkit.yaml").write_text(config)
    launch()
    model = on_meta()
    model.load_state_dict(reference.state_dict())
    assert model.embed.weight.is_meta


def test_no_model_is_kept_alive(reference, launch):
    launch()
    model = on_meta().to_empty(device="cpu")
    model.load_state_dict(reference.state_dict())
    alive = weakref.ref(model.embed)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_tensor_that_no_load_reached_is_named_in_any_layout(launch, layout):
    launch()
    layers = (nn.Conv2d(4, 4, 3, bias=False, device="meta") for _ in range(2))
    model = nn.Sequential(*layers).to(memory_format=layout).to_empty(device="cpu")
    model.load_state_dict({"0.weight": torch.rand(4, 4, 3, 3)}, strict=False)
    (warning,) = (found for found in run_init(model) if found.status == "warning")
    assert "1.weight" in warning.seen
