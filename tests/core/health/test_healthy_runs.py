"""Runs that look odd and are fine, and what the check costs a healthy one."""

import copy
import io
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, SparseAdam
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._python_dispatch import TorchDispatchMode

from tests.core.health.loop import IDS, Model, outcome, reported, train, watch

PRETRAINED = {"init": {"weights": "base"}}
NO_LABELS = torch.full_like(IDS, -100)


def assert_trains(report):
    findings = [finding for finding in report.findings if finding.fix == "health"]
    assert list(map(outcome, findings)) == [("not_needed", "health", "learning")]


@pytest.mark.parametrize("closure", [False, True])
def test_a_healthy_run_is_the_same_to_the_bit_and_nothing_stays_behind(closure):
    def run(config):
        model = Model(dropout=0.5)
        optimizer = AdamW(model.parameters())
        report = train(model, optimizer, config=config, closure=closure, steps=12)
        assert not optimizer._optimizer_step_pre_hooks
        torch.save((model, optimizer.state_dict()), saved := io.BytesIO())
        assert b"fixkit" not in saved.getvalue()
        return report, [*model.parameters(), *(p.grad for p in model.parameters()), torch.rand(1)]

    (report, ours), (_, unpatched) = run({}), run({"health": False})
    assert_trains(report)
    torch.testing.assert_close(ours, unpatched, rtol=0, atol=0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs = self.largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.syncs += func is torch.ops.aten._local_scalar_dense.default
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


def test_it_copies_no_weight_and_later_only_reads_one_loss_in_ten():
    model = Model(64)
    optimizer = SGD(model.parameters(), 0.1)
    with Operations() as early:
        steps, _ = watch(model, [optimizer])
    late = Operations()
    for step in range(30):
        mode, loss = late if step >= 10 else early, model()
        with mode:
            steps.before_backward(loss)
        loss.backward()
        with mode:
            steps.after_backward()
        optimizer.step()
        with mode:
            steps.after_update()
        assert not optimizer._optimizer_step_pre_hooks
    assert early.largest <= IDS.numel()
    assert (late.syncs, late.largest) == (2, 0)


def test_a_learning_rate_of_zero():
    model = Model()
    assert not reported(train(model, SGD(model.parameters(), 0.0), steps=25))


def test_a_warm_up_whose_first_steps_are_too_small_to_show():
    model = Model()
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = LambdaLR(optimizer, lambda step: 10.0 ** (2 * step - 20) if step else 0)
    assert_trains(train(model, optimizer, scheduler=scheduler, steps=11))


def test_steps_that_a_scaler_skips():
    model = Model()
    model.head.bias.register_hook(lambda gradient: gradient.half().float())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    assert_trains(train(model, scaler=scaler, steps=20))
    assert scaler.get_scale() < 2.0**24


def test_loras_zero_matrix():
    model = Model().requires_grad_(False)
    model.down, model.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
    nn.init.zeros_(model.up.weight)
    model.body.register_forward_hook(lambda _, args, out: out + model.up(model.down(*args)))
    assert_trains(train(model, steps=1))
    assert not model.down.weight.grad.any()


@pytest.mark.parametrize("name", ["experts", "branches"])
def test_idle_experts(name):
    model = Model()
    model.add_module(name, nn.ModuleList(nn.Linear(16, 16) for _ in range(4)))
    model.body.register_forward_hook(lambda _, args, out: getattr(model, name)[1](out))
    assert_trains(train(model))


def test_embeddings_of_new_tokens_that_the_first_batches_lack():
    model = Model().requires_grad_(False)
    factors = iter([0] * 6)
    model.embed.requires_grad_().weight.register_hook(lambda grad: grad * next(factors, 1))
    assert_trains(train(model, steps=8))


def test_training_from_scratch_with_a_zero_head():
    model = Model()
    for parameter in model.head.parameters():
        nn.init.zeros_(parameter)
    assert_trains(train(model))


def test_batches_with_no_label_token():
    model = Model()
    assert_trains(train(model, loss=lambda step: model(IDS if step == 5 else NO_LABELS), steps=25))


def test_a_constant_in_place_of_the_loss_of_an_empty_batch():
    model = Model()

    def loss(step):
        return model() if step > 4 else torch.zeros((), requires_grad=True)

    assert_trains(train(model, loss=loss, steps=6))


def test_a_policy_loss_whose_first_advantages_are_zero():
    model = Model()

    def loss(step):
        log_probs = model.head(model.body(model.embed(IDS))).log_softmax(-1)[..., 0]
        return -(log_probs * (step > 7)).mean()

    assert_trains(train(model, loss=loss, steps=10))


@pytest.mark.parametrize("start", [1, 3, 25, 103])
@pytest.mark.parametrize("idle", ["times zero", "detached"])
def test_a_loss_that_starts_late(start, idle):
    model, warned = Model(), []

    def loss(step):
        if step < start:
            return model() * 0 if idle == "times zero" else model().detach().requires_grad_()
        return model()

    optimizer = AdamW(model.parameters())
    steps, report = watch(model, [optimizer])
    for step in range(start + 2):
        optimizer.zero_grad()
        steps.before_backward(loss(step)).backward()
        steps.after_backward()
        optimizer.step()
        steps.after_update()
        warned.append(bool(reported(report)))
    steps.close()
    assert not any(warned[:99])
    assert_trains(report)


def test_a_short_run_with_no_advantage_yet():
    model = Model()
    assert not reported(train(model, loss=lambda _: (model.embed(IDS) * 0).sum(), steps=8))


@pytest.mark.parametrize("constant", [0.0, 1.0])
def test_a_linear_model_that_starts_from_zeros_with_a_late_loss(constant):
    model = nn.Linear(4, 1)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)

    def loss(step):
        return (model(torch.ones(4)) - 1).square().sum() * (step > 3) + constant

    assert_trains(train(model, loss=loss, steps=6))


def test_a_head_that_is_unfrozen_later_while_nothing_holds_the_body():
    model = Model()
    optimizer = SGD(model.head.requires_grad_(False).parameters(), 0.1)

    def loss(step):
        model.head.requires_grad_(step > 14)
        return model()

    assert_trains(train(model, optimizer, loss, steps=25))


def test_only_the_head_is_in_the_optimizer():
    model = Model()
    assert_trains(train(model, SGD(model.head.parameters(), 0.1), steps=25))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", ["parameter", "frozen", "buffer", "embedding", "meta"])
@pytest.mark.parametrize("bad_batch", [None, 0, 1, 9])
def test_a_bad_tensor_that_nothing_reads_beside_a_bad_batch_that_is_skipped(
    value, place, bad_batch
):
    model, unused = Model(), torch.full((4,), value)
    if place == "buffer":
        model.register_buffer("unused", unused)
    elif place == "embedding":
        model.embed.weight = nn.Parameter(torch.cat([model.embed.weight, unused.repeat(1, 4)]))
    elif place == "meta":
        model.unused = nn.Linear(2, 2, device="meta")
    else:
        model.unused = nn.Parameter(unused, requires_grad=place == "parameter")

    def skip(step):
        if step == bad_batch:
            model.zero_grad()

    def loss(step):
        return model() * (math.nan if step == bad_batch else 1)

    assert_trains(train(model, loss=loss, before_step=skip, steps=12))


def test_a_script_that_restores_the_weights_after_a_bad_update():
    model = Model()
    saved = copy.deepcopy(model.state_dict())

    def loss(step):
        if step == 1:
            model.load_state_dict(saved)
        return model() * (1 if step else math.nan)

    assert not reported(train(model, loss=loss))


def test_a_warning_of_bad_losses_is_withdrawn_when_they_end():
    model, scaler = Model(), torch.amp.GradScaler("cpu")

    def loss(step):
        return model() * (math.nan if step < 12 else 1)

    assert_trains(train(model, loss=loss, scaler=scaler, steps=20))


def test_eval_mode_where_it_makes_no_difference():
    assert_trains(train(Model().eval()))


def test_a_pretrained_model_with_another_loss_near_ln_vocabulary():
    model = Model(1100)
    assert_trains(train(model, loss=lambda _: model().square().sqrt(), config=PRETRAINED, steps=1))


def test_deepspeed_hides_the_gradients():
    assert not reported(
        train(Model(), SGD([nn.Parameter(torch.ones(1))], 0.1), sharding="deepspeed")
    )


@pytest.mark.parametrize("frozen", [False, True], ids=["under no_grad", "frozen"])
def test_a_teacher_in_eval_mode(frozen):
    teacher = Model(dropout=0.1).eval().requires_grad_(not frozen)
    pair = nn.ModuleDict({"student": Model(), "teacher": teacher})

    def loss(_):
        with torch.no_grad():
            teacher_loss = teacher()
        return pair.student() + teacher_loss

    assert_trains(train(pair, SGD(pair.student.parameters(), 0.1), loss))


def test_a_batch_norm_in_eval_mode():
    model = Model()
    model.body.append(nn.BatchNorm1d(8).eval())
    assert_trains(train(model))


def test_a_critic_that_takes_five_steps_to_the_generators_one():
    gan = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    optimizers = {name: AdamW(part.parameters()) for name, part in gan.items()}
    steps, report = watch(gan, list(optimizers.values()))
    for turn in ["critic"] * 5 + ["generator"]:
        for name, part in gan.items():
            part.requires_grad_(name == turn)
        gan.zero_grad()
        steps.before_backward(gan.critic(gan.generator(torch.ones(4))).sum(), share=None).backward()
        steps.after_backward()
        optimizers[turn].step()
        steps.after_update()
    steps.close()
    assert_trains(report)


def test_a_checkpointed_generator_that_is_idle_while_the_critic_learns():
    gan = nn.ModuleDict({"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)})
    gan.generator.gradient_checkpointing = True
    optimizers = {name: AdamW(part.parameters()) for name, part in gan.items()}
    steps, report = watch(gan, list(optimizers.values()))
    for turn in ("critic", "generator"):
        fake = gan.generator(torch.ones(4))
        score = gan.critic(fake.detach() if turn == "critic" else fake).sum()
        steps.before_backward(score, share=None).backward()
        steps.after_backward()
        optimizers[turn].step()
        steps.after_update()
    steps.close()
    assert_trains(report)


def test_a_critic_that_joins_late():
    model = Model()
    model.critic = nn.Linear(4, 1)
    first = SGD([p for name, p in model.named_parameters() if "critic" not in name], 0.1)
    steps, report = watch(model, [first, SGD(model.critic.parameters(), 0.1)])
    steps.before_backward(model(), share=None).backward()
    steps.after_backward()
    first.step()
    steps.after_update()
    steps.close()
    assert_trains(report)


def test_a_script_that_calls_backward_itself():
    model = Model()
    optimizer = SGD(model.parameters(), 0.1)
    steps, report = watch(model, [optimizer])
    for _ in range(20):
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.after_update()
    assert_trains(report)


def test_a_new_head_whose_loss_happens_to_be_that_of_the_vocabulary():
    class Classifier(Model):
        def get_output_embeddings(self):
            return None

    model = Classifier()
    nn.init.zeros_(model.head.weight)
    nn.init.zeros_(model.head.bias)
    assert_trains(train(model, config=PRETRAINED))


def test_an_optimizer_that_steps_in_the_backward_pass_after_a_warm_up():
    model, rate = Model(), [0.0]

    def update(parameter):
        parameter.data -= rate[0] * parameter.grad
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    dummy = SGD([torch.zeros(1, 1)], 0.1)
    report = train(model, dummy, steps=8, before_step=lambda step: rate.insert(0, 0.1 * (step > 4)))
    assert not reported(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_master_copies(dtype):
    model = Model().to(dtype)
    masters = list(copy.deepcopy(model).float().parameters())
    pairs = list(zip(masters, model.parameters(), strict=True))

    def loss(_):
        for master, parameter in pairs:  # A step late, so that the first one moves no weight.
            parameter.data.copy_(master)
        return model()

    def copy_gradients(_):
        for master, parameter in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None

    assert_trains(train(model, AdamW(masters), loss, before_step=copy_gradients))


def test_sparse_gradients():
    table = nn.Embedding(5000, 4, sparse=True)
    assert_trains(train(table, SparseAdam(table.parameters()), lambda _: table(IDS[0, 1]).sum()))


def test_many_backward_passes_in_one_step():
    model = Model()
    assert_trains(train(model, LBFGS(model.parameters(), 0.1, max_iter=3), closure=True, steps=2))


def test_masks_bounds_packed_bits_and_offloaded_weights():
    model = Model()
    model.register_buffer("mask", torch.full((4, 4), -math.inf))
    model.register_buffer("lowest_seen", torch.tensor(math.inf))
    model.head.bias.data[3] = -math.inf
    model.bound = nn.Parameter(torch.tensor(math.inf), requires_grad=False)
    model.packed = nn.Linear(4, 4, bias=False).requires_grad_(False)
    model.packed.weight.fill_(math.nan).quant_state = object()
    model.offloaded = nn.Linear(4, 4, device="meta").requires_grad_(False)
    model.offloaded._hf_hook = SimpleNamespace(offload=True)
    assert_trains(train(model, loss=lambda _: model(IDS.masked_fill(IDS == 3, 4))))


def test_lazy_and_complex_parameters():
    model = nn.Sequential(nn.LazyLinear(4))
    model.phase = nn.Parameter(torch.ones(4, dtype=torch.complex128))
    assert_trains(train(model, loss=lambda _: (model(torch.ones(3)) * model.phase).abs().sum()))


@pytest.mark.parametrize("returned", [None, {"loss": 1.0}, torch.ones(3), 2.0])
def test_a_step_that_returns_no_scalar_tensor(returned):
    model = Model()
    optimizer = SGD(model.parameters(), 0.1)
    steps, report = watch(model, [optimizer])
    steps.before_backward(returned)
    model().backward()
    steps.after_backward()
    optimizer.step()
    steps.after_update()
    assert_trains(report)


def test_a_compiled_model_is_compiled_once():
    graphs = []
    model = Model().half()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    report = train(compiled, steps=12)
    assert_trains(report)
    assert len(graphs) == 1
    assert not any(module._forward_hooks for module in model.modules())


def test_a_script_that_goes_back_to_a_checkpoint_on_a_nan_loss_is_not_stopped():
    model = Model()
    saved = copy.deepcopy(model.state_dict())

    def loss(step):
        if step == 4:  # The loss of step 3 was NaN.
            model.load_state_dict(saved)
        return model() + ((model.head.weight * 0).sqrt().sum() if step == 2 else 0)

    assert_trains(train(model, loss=loss, steps=12))


def test_a_large_table_of_zeros_under_a_late_loss_is_no_sign_of_a_missed_load():
    model = Model()
    model.table = nn.Parameter(torch.zeros(1000, 100))
    assert_trains(train(model, loss=lambda step: (model() + model.table.sum()) * (step > 1) + 1))
