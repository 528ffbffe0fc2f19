"""What the init fix does in each mode, and what it leaves alone in a run that works."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fixkit
from fixkit import FixkitError, load_weights
from fixkit.fixes.init import prepare, torch_patches
from tests.core.init.models import IDS, TIE, Forgetful, Tiny, on_meta, rows, run_init, same

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta")

FSDP = {"sharding": "fsdp", "training": True}


@pytest.fixture
def launch_in(launch, monkeypatch):
    def in_mode(mode):
        monkeypatch.setenv("FIXKIT_MODE", mode)
        launch()

    return in_mode


def effects(findings):
    return {finding.effect for finding in findings if finding.status == "fixed"}


def initialise(model):
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    model.rotary.inv_freq.fill_(0.5)
    model.steps.zero_()


def through_a_framework(model, initialiser=initialise):
    """What Lightning and Composer do around the fix's calls, without the sharding."""
    session = fixkit.Session()
    session.fix(session.describe(model, materializes=True, **FSDP), "init")
    if any(parameter.is_meta for parameter in model.parameters()):
        initialiser(model.to_empty(device="cpu"))
    session.fix(session.describe(model, **FSDP), "init")
    session.watch_steps(session.describe(model, **FSDP)).close()
    return session.report.findings


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
@pytest.mark.parametrize(("build", "effect"), [(on_meta, "rescued"), (Tiny, "changed_result")])
def test_init_weights_are_loaded_where_the_mode_allows(reference, config, mode, build, effect):
    model = build()
    before, rng = copy.deepcopy(model), torch.get_rng_state()
    findings = run_init(model, {**config, "mode": mode})
    assert torch.equal(torch.get_rng_state(), rng)
    if fixkit.Policy(mode).allows(effect):
        assert same(model, reference)
        assert effects(findings) == {effect}
    else:
        assert model.embed.weight.is_meta if build is on_meta else same(model, before)
        assert rows(findings, "warning") == [("init.weights", "weights left")]
        assert not effects(findings)


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_a_load_into_meta_is_rescued_or_watched(reference, launch_in, mode):
    launch_in(mode)
    model = on_meta()
    model.load_state_dict(reference.state_dict())
    findings = run_init(model)
    if mode == "observe":
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        assert {finding.status for finding in findings} == {"warning"}
    else:
        assert same(model, reference)
        assert effects(findings) == {"rescued"}


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_only_fix_changes_what_a_framework_would_train_from_scratch(launch_in, mode):
    saved = Tiny(tied=False)

    def loaded():
        model = on_meta(tied=False)
        model.load_state_dict(saved.state_dict())
        torch.manual_seed(1)
        return model

    initialise(unpatched := loaded().to_empty(device="cpu"))
    launch_in(mode)
    findings = through_a_framework(model := loaded())
    assert same(model, saved if mode == "fix" else unpatched)
    assert ("changed_result" in effects(findings)) == (mode == "fix")
    assert rows(findings, "warning") == [("init.load_into_meta", "arrival")] * (mode != "fix")


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_only_fix_restores_a_tie_in_a_run_that_works(reference, launch_in, mode):
    def script():
        model = on_meta().to_empty(device="cpu")
        model.rotary.inv_freq.fill_(0.5)
        model.load_state_dict(reference.state_dict())
        return model

    def after_a_step(model):
        model(IDS).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model.embed.weight

    unpatched = script()
    launch_in(mode)
    findings = run_init(model := script())
    assert torch.equal(after_a_step(model), after_a_step(unpatched)) == (mode != "fix")
    assert effects(findings) == ({"changed_result"} if mode == "fix" else set())
    assert all(TIE in f.seen for f in findings if f.status == "warning")
    assert bool(rows(findings, "warning")) == (mode != "fix")


def test_observe_names_a_buffer_that_to_empty_left(launch_in):
    launch_in("observe")
    findings = run_init(on_meta(tied=False).to_empty(device="cpu"))
    assert rows(findings, "warning") == [("init.repair", "buffers recomputed: rotary.inv_freq")]


def test_a_mode_given_to_apply_holds_from_then_on(reference, launch):
    launch()
    fixkit.apply(model := on_meta(), {"mode": "observe", "report": False})
    model.body.load_state_dict(reference.body.state_dict())
    assert model.body[0].weight.is_meta

    (other := on_meta()).load_state_dict(reference.state_dict())
    assert ("init", "mode came late") in rows(run_init(other, {"mode": "observe"}), "warning")


@pytest.mark.parametrize("mode", ["fix", "exact", "observe"])
def test_a_script_that_loads_twice_and_sets_its_buffers_has_nothing_to_fix(launch_in, mode):
    first, second = Tiny(tied=False), Tiny(tied=False)

    def script():
        model = on_meta(tied=False)
        model.load_state_dict(first.state_dict())  # Only to check the keys.
        model.to_empty(device="cpu").load_state_dict(second.state_dict())
        model.rotary.inv_freq = torch.full((8,), 0.5)
        return model

    unpatched = script()
    launch_in(mode)
    findings = run_init(model := script())
    assert [finding.status for finding in findings] == ["not_needed"]
    assert same(model, unpatched)


def test_a_state_dict_on_meta_still_loads_into_a_meta_model(launch):
    launch()
    (model := on_meta()).load_state_dict(on_meta().state_dict())
    assert model.embed.weight.is_meta


@pytest.mark.parametrize("when", ["on meta", "after to_empty", "after the load"])
def test_weights_that_the_script_unties_stay_untied(reference, launch, when):
    def untie(now):
        if now == when:
            model.head.weight = nn.Parameter(model.head.weight.detach().clone())

    launch()
    model = on_meta()
    untie("on meta")
    if when == "after to_empty":
        model.to_empty(device="cpu")
    untie("after to_empty")
    model.load_state_dict(reference.state_dict())
    untie("after the load")
    findings = run_init(model)
    assert model.head.weight is not model.embed.weight
    assert same(model, reference)
    assert bool(rows(findings, "warning")) == (when != "after the load")


def test_a_buffer_that_the_script_set_outlives_init_weights(config, launch):
    launch()
    model = Tiny()
    model.rotary.inv_freq /= 4
    scaled = model.rotary.inv_freq.clone()
    run_init(model, config)
    assert_close(model.rotary.inv_freq, scaled)


def test_a_buffer_that_the_script_sets_after_to_empty_is_not_reported(launch):
    launch()
    model = on_meta(Forgetful).to_empty(device="cpu")
    model.weight.data.fill_(1)
    model.table.data.fill_(1)
    assert not rows(run_init(model), "warning")


def test_a_meta_layer_that_is_never_called_stops_nothing(reference):
    model = copy.deepcopy(reference)
    model.pooler = nn.Linear(8, 8, bias=False, device="meta")
    assert rows(run_init(model), "warning") == [("init.weights", "on meta")]
    assert same(model, reference)
    with pytest.raises(FixkitError, match=r"pooler\.weight"):
        model.pooler(torch.ones(8))
    load_weights(model.pooler, {"weight": torch.ones(8, 8)})
    model.pooler(torch.ones(8))
    assert not model.pooler._forward_pre_hooks


@pytest.mark.parametrize("forced", [False, True])
def test_an_alias_in_the_optimizer_is_replaced_only_on_request(reference, forced):
    alias = nn.Parameter(reference.body[0].weight.detach())
    optimizer = torch.optim.SGD([alias, reference.embed.weight], 0.1)
    config = {"init": {"check_optimizer": True}} if forced else {}
    findings = run_init(reference, config, optimizers=[optimizer])
    assert (optimizer.param_groups[0]["params"][0] is alias) != forced
    assert rows(findings, "fixed" if forced else "warning") == [("init.check_optimizer", "")]


@pytest.mark.parametrize("patched", [False, True])
def test_the_advice_fits_what_was_seen(reference, launch, patched):
    if patched:
        launch()
    model = on_meta()
    with torch.device("meta"):
        model.mask = nn.ParameterList([torch.ones(8, 8)])
    model.load_state_dict(reference.state_dict(), strict=False)
    with pytest.raises(FixkitError) as stop:
        through_a_framework(model, lambda _: None)
    assert ("fixkit run" in str(stop.value)) != patched
    assert ("mask.0" in str(stop.value) and "embed.weight" not in str(stop.value)) == patched


def test_a_fault_in_a_check_ends_no_run(reference, launch, monkeypatch):
    def broken(*args, **kwargs):
        raise IndexError

    monkeypatch.delenv("FIXKIT_RAISE_FAULTS")
    monkeypatch.setattr(torch_patches, "_needs_help", broken)
    monkeypatch.setattr(prepare, "restore_ties", broken)
    assert rows(run_init(Tiny()), "warning") == [("init", "fault: restored ties and buffers")]
    launch()
    (model := Tiny()).load_state_dict(reference.state_dict())
    assert same(model, reference)
    assert rows(run_init(model), "warning") == [("init", "fault: help with load_state_dict")]
