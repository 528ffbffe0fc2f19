"""Scripts with no trainer, many of which do not train a language model in the usual way."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.data import DataLoader

from fixkit.testing import samples
from tests.torch_plugin.driver import CHUNKED, LM, batch, enabled, fit


def gan():
    generator = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))
    critic = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for real in DataLoader(torch.randn(16, 3), 4, shuffle=True):
        for sign, optimizer in zip((-1, 1), optimizers, strict=True):
            optimizer.zero_grad()
            fake = generator(torch.randint(10, (4,)))
            (sign * (critic(fake) - critic(real)).mean()).backward()
            optimizer.step()
    return generator, critic


def inference():
    model = LM().half()
    model(batch(0))
    return [model]


def bare_tensors():
    model, prompt = LM().requires_grad_(False), torch.zeros(8, requires_grad=True)
    model.wte.register_forward_hook(lambda module, args, output: output + prompt)
    fit(model, torch.optim.Adam([prompt]))
    return [nn.ParameterList([prompt])]


def evaluation_with_an_optimizer():
    model = LM().half()
    model.optimizer = torch.optim.Adam(model.parameters())
    with torch.no_grad():
        model(batch(0))
    return [model]


def lbfgs():
    def closure():
        optimizer.zero_grad()
        (loss := model(batch(0))).backward()
        return loss

    model = LM().double()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    for _ in range(3):
        optimizer.step(closure)
    return [model]


def maml():
    def outer_loss(ids):
        weights = dict(model.named_parameters())
        inner = functional_call(model, weights, ids[:2])
        grads = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads, strict=True)}
        return functional_call(model, fast, ids[2:])

    model = LM()
    fit(outer_loss, torch.optim.SGD(model.parameters(), 0.5))
    return [model]


def reptile():
    model = LM()
    outer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(5):
        fast = copy.deepcopy(model)
        fit(fast, torch.optim.SGD(fast.parameters(), 0.5))
        for slow, moved in zip(model.parameters(), fast.parameters(), strict=True):
            slow.grad = (slow - moved).detach()
        outer.step()
    return [model]


def gradient_penalty():
    def loss(ids):
        (grad,) = torch.autograd.grad(plain := model(ids), model.mix.weight, create_graph=True)
        return plain + grad.square().sum()

    model = LM()
    fit(loss, torch.optim.SGD(model.parameters(), 0.5))
    return [model]


def two_optimizers():
    model = LM()
    rest = [*model.mix.parameters(), *model.lm_head.parameters()]
    fit(model, torch.optim.Adagrad(model.wte.parameters()), torch.optim.SGD(rest, 0.5))
    return [model]


def steps_in_the_backward_pass():
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model = LM()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.5) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    fit(model)
    return [model]


def two_models_in_turn():
    models = [LM(seed) for seed in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    for step in range(12):
        for width, model, optimizer in zip((9, 17), models, optimizers, strict=True):
            model(batch(step)[:, :width]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return models


def two_models_one_after_the_other():
    models = [LM(seed) for seed in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in models]
    models[1](batch(0))
    for model, optimizer in zip(models, optimizers, strict=True):
        fit(model, optimizer, steps=12, scaler=torch.amp.GradScaler("cpu"))
    return models


def sparse_and_lazy_layers():
    table, model = nn.Embedding(300, 4, sparse=True), nn.Sequential()
    model.extend([table, nn.LazyLinear(1)])
    optimizers = torch.optim.SparseAdam(table.parameters()), torch.optim.SGD(model[1].parameters())
    fit(lambda ids: model(ids).square().mean(), *optimizers)
    return [model]


def text_gan():
    generator = nn.Sequential(nn.Embedding(300, 4), nn.Linear(4, 300))
    critic = nn.Sequential(nn.Linear(300, 1))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (generator, critic)]
    for step in range(12):
        fake = F.gumbel_softmax(generator(batch(step)))
        if step > 3:  # The critic gets a head start.
            optimizers[0].zero_grad()
            (-critic(fake).mean()).backward()
            optimizers[0].step()
        optimizers[1].zero_grad()
        critic(fake.detach()).mean().backward()
        optimizers[1].step()
    return generator, critic


def distillation_with_dropout():
    student, teacher = samples.llama(attention_dropout=0.1), samples.llama(seed=1).eval()
    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for one in DataLoader(samples.rows(), 4, shuffle=True, collate_fn=samples.stack):
        with torch.no_grad():
            targets = teacher(one["input_ids"]).logits.softmax(-1)
        ours = student(one["input_ids"]).logits.log_softmax(-1)
        F.kl_div(ours, targets, reduction="batchmean").backward()
        optimizer.step()
        optimizer.zero_grad()
    return student, teacher


def outcome(script, config):
    torch.manual_seed(0)
    with enabled(config):
        models = script()
    return [model.state_dict() for model in models], torch.get_rng_state()


@pytest.mark.parametrize("script", [gan, inference, bare_tensors])
def test_what_trains_no_language_model_is_not_touched(script, capsys):
    assert_close(outcome(script, CHUNKED), outcome(script, None), rtol=0, atol=0)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "script",
    [
        evaluation_with_an_optimizer,
        lbfgs,
        maml,
        reptile,
        gradient_penalty,
        two_optimizers,
        steps_in_the_backward_pass,
        two_models_in_turn,
        two_models_one_after_the_other,
        sparse_and_lazy_layers,
        text_gan,
        distillation_with_dropout,
    ],
)
def test_an_unusual_loop_has_the_same_result_and_no_warning(script, capsys):
    expected = outcome(script, None)
    assert_close(outcome(script, {**CHUNKED, "strict": True}), expected, rtol=1e-4, atol=1e-5)
    assert "warning" not in capsys.readouterr().err
    assert_close(outcome(script, {**CHUNKED, "mode": "observe"}), expected, rtol=0, atol=0)
