import random

import pytest
import torch
from torch import nn

from fixkit import FixkitError, load_weights
from tests.core.init.models import (
    IDS,
    LOADED,
    TIE,
    Forgetful,
    Tiny,
    emptied,
    message,
    on_meta,
    rows,
    same,
    without,
)

BUILDS = pytest.mark.parametrize("build", [on_meta, emptied, Tiny])


def test_unpatched_loading_leaves_an_emptied_model_wrong(reference):
    model = emptied()
    model.load_state_dict(reference.state_dict())
    assert not same(model, reference)
    assert model.head.weight is not model.embed.weight


@BUILDS
@pytest.mark.parametrize("absent", ["", "head.weight", "embed.weight"])
def test_it_equals_a_normal_load(reference, build, absent):
    model = build()
    findings = load_weights(model, without(reference.state_dict(), absent))
    assert same(model, reference)
    assert model.head.weight is model.embed.weight
    assert model.steps == 3
    assert {finding.status for finding in findings} == {"fixed"}


@BUILDS
def test_an_earlier_optimizer_still_trains_it(reference, build):
    model = build()
    model.body[1].requires_grad_(False)
    model.body[0].weight.note = "kept"
    calls = []
    model.body[0].weight.register_hook(lambda grad: calls.append("grad"))
    model.body[0].weight.register_post_accumulate_grad_hook(lambda p: calls.append("after"))
    reference.body[1].requires_grad_(False)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    load_weights(model, reference.state_dict())
    for trained, optimizer in zip((model, reference), optimizers, strict=True):
        trained(IDS).square().mean().backward()
        optimizer.step()
    assert same(model, reference)
    assert model.body[0].weight.note == "kept"
    assert calls == ["grad", "after"]


def test_it_shares_no_memory_with_the_state_dict(reference):
    state = {key: value.clone() for key, value in reference.state_dict().items()}
    assigned = Tiny()
    assigned.load_state_dict(state, assign=True)
    models = [on_meta(), emptied(), assigned]
    for model in models:
        load_weights(model, state)
    for value in state.values():
        value.zero_()
    assert all(same(model, reference) for model in models)


def test_it_leaves_the_random_generators_alone(reference):
    model = on_meta()
    before = torch.get_rng_state(), random.getstate()
    load_weights(model, reference.state_dict())
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_callers_context_does_not_matter(reference, context):
    model = on_meta()
    with context():
        load_weights(model, reference.state_dict())
    model(IDS).sum().backward()
    assert same(model, reference)


@BUILDS
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"body.1.bias": None}, "cannot be found in the state dict: body.1.bias"),
        ({"body.1.bias": torch.ones(9)}, r"body.1.bias \(\[9\] saved, \[8\] in the model"),
        ({"body.1.bias": torch.ones(8, dtype=torch.int8)}, "quantised"),
        ({"body.1.bias": torch.ones(8).to(torch.float8_e4m3fn)}, "quantised"),
        ({"body.1.bias": torch.ones(8, device="meta")}, "has no values"),
    ],
)
def test_a_fault_is_named_and_nothing_changes(reference, build, change, complaint):
    model = build()
    before = {k: (v, v.clone()) for k, v in model.state_dict(keep_vars=True).items()}
    with pytest.raises(FixkitError, match=complaint):
        load_weights(model, reference.state_dict() | change)
    for key, now in model.state_dict(keep_vars=True).items():
        tensor, values = before[key]
        assert now is tensor
        assert now.is_meta if values.is_meta else torch.equal(now, values)


def test_a_pinned_parameter_undoes_the_load(reference):
    model = on_meta()
    pin = torch._C._WeakTensorRef(model.body[1].bias)
    with pytest.raises(FixkitError, match=r"body\.1\.bias cannot leave the meta device"):
        load_weights(model, reference.state_dict())
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert not pin.expired()


def test_the_model_keeps_its_dtype_unless_values_overflow(reference):
    model = on_meta().half()
    with pytest.raises(FixkitError, match="65,504"):
        load_weights(model, reference.state_dict() | {"body.1.bias": torch.full([8], 1e6)})
    findings = load_weights(model, reference.state_dict())
    assert "float32 to float16" in message(findings, "fixed", *LOADED)
    assert torch.equal(model.embed.weight, reference.embed.weight.half())


def test_an_untied_checkpoint_is_never_merged():
    saved = Tiny(tied=False)
    with pytest.raises(FixkitError, match="different values"):
        load_weights(on_meta(), saved.state_dict())
    model = emptied()
    findings = load_weights(model, saved.state_dict())
    assert rows(findings, "warning") == [("init.weights", f"tie values differ: {TIE}")]
    assert same(model, saved)


def test_an_untied_model_stays_untied(reference):
    model = on_meta(tied=False)
    findings = load_weights(model, reference.state_dict())
    assert rows(findings, "warning") == [("init.weights", f"tie lost: {TIE}")]
    assert model.head.weight.data_ptr() != model.embed.weight.data_ptr()
    assert same(model, reference)


def test_a_tie_does_not_change_what_is_frozen(reference):
    model = emptied()
    model.embed.requires_grad_(False)
    findings = load_weights(model, without(reference.state_dict(), "head.weight"))
    assert rows(findings, "warning") == [("init.weights", f"tie attributes differ: {TIE}")]
    assert model.head.weight.requires_grad
    assert same(model, reference)


def test_tie_weights_is_followed(reference):
    class Opaque(Tiny):
        def __init__(self, secret=None):
            super().__init__()

        def tie_weights(self):
            self.head.weight = self.embed.weight

    model = emptied(Opaque)
    load_weights(model, without(reference.state_dict(), "head.weight"))
    assert model.head.weight is model.embed.weight
    assert same(model, reference)


def test_a_buffer_is_never_guessed_from_a_default():
    saved = Forgetful(base=5.0)
    with pytest.raises(FixkitError, match="table is on the meta device"):
        load_weights(on_meta(Forgetful, base=5.0), saved.state_dict())
    findings = load_weights(emptied(Forgetful), saved.state_dict())
    assert rows(findings, "warning") == [("init.weights", "buffers unknown: table")]
    model = on_meta(Forgetful)
    load_weights(model, saved.state_dict() | {"table": saved.table})
    assert torch.equal(model.table, saved.table)


def test_a_buffer_is_not_built_from_an_argument_that_was_changed():
    class Scaled(Forgetful):
        def __init__(self, base):
            super().__init__(base * 2)
            self.base = base * 2

    with pytest.raises(FixkitError, match="table"):
        load_weights(on_meta(Scaled, base=5.0), Scaled(5.0).state_dict())


def test_reset_parameters_gives_buffers_and_spares_the_weights():
    class Resettable(Forgetful):
        def reset_parameters(self):
            nn.init.zeros_(self.weight)
            self.table.copy_(torch.arange(4.0))

    model = on_meta(Resettable)
    load_weights(model, {"weight": torch.full([4], 2.0)})
    assert model.table.tolist() == [0, 1, 2, 3]
    assert model.weight.tolist() == [2, 2, 2, 2]


def test_new_tensors_are_initialised_on_request(reference):
    model = on_meta()
    state = without(reference.state_dict(), "body.1.weight", "body.0.bias")
    findings = load_weights(model, state, initialize=["body.*"])
    assert "body.1.weight" in message(findings, "fixed", "init.initialize")
    assert torch.equal(model.body[1].weight, torch.ones(8))
    assert 0 < model.body[0].bias.abs().max() < 1
    assert torch.equal(model.body[0].weight, reference.body[0].weight)


def test_a_norm_that_the_initialiser_skips_is_named(reference):
    class LazyNorm(nn.LayerNorm):
        def reset_parameters(self):
            nn.init.ones_(self.weight[:4])

    model = on_meta()
    model.body[1] = LazyNorm(8, device="meta")
    with pytest.raises(FixkitError, match=r"body\.1\.weight .* no initialiser"):
        load_weights(model, without(reference.state_dict(), "body.1.weight"), initialize="body.*")


@pytest.mark.parametrize("device", ["meta", "nowhere", "cuda:99"])
def test_a_bad_device_is_named(reference, device):
    with pytest.raises(FixkitError, match=device):
        load_weights(on_meta(), reference.state_dict(), device=device)
