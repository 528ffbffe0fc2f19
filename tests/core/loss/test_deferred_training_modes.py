"""Deferred logits under autocast, loss scaling, activation checkpointing and torch.compile."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.core.loss.support import (
    TinyLM,
    batch,
    fix,
    grads,
    loss_findings,
    own_loss,
    pair,
    statuses,
)

IDS, LABELS = batch()


def mixed_loss(logits):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return own_loss(logits, LABELS) + 0.1 * entropy.mean()


def compare(step, **options):
    *models, report = pair(**options)
    outcomes = []
    for model in models:
        loss = step(model)
        loss.backward()
        outcomes.append((loss, grads(model)))
    assert_close(outcomes[1], outcomes[0])
    return report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_is_as_close_to_fp32_as_without_fixkit(dtype):
    ids, labels = torch.randint(300, (2, 8, 64), generator=torch.Generator().manual_seed(0))

    def gradient(model, enabled):
        model.zero_grad()
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
        with torch.autocast("cpu", dtype, enabled=enabled):
            loss = own_loss(model(ids).float(), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters(), lr=1))
        return torch.cat([grad.flatten() for grad in grads(model.head)])

    unpatched, fixed, report = pair(dtype=torch.float32, hidden=32, vocab=300)
    exact = gradient(unpatched, False)
    assert (gradient(fixed, True) - exact).norm() <= (gradient(unpatched, True) - exact).norm()
    assert statuses(report) == {"fixed"}


def test_an_fp16_head_under_bf16_autocast():
    outcomes = []
    for model in pair(dtype=torch.float16)[:2]:
        with torch.autocast("cpu", torch.bfloat16):
            outcomes.append(own_loss(model(IDS), LABELS))
    assert_close(*outcomes)


@pytest.mark.parametrize(
    "loss",
    [
        lambda z, t: kl_divergence(Categorical(logits=t), Categorical(logits=z)),
        lambda z, t: kl_divergence(Categorical(logits=z), Categorical(logits=t)),
        lambda z, t: Categorical(logits=z).entropy(),
        lambda z, t: z.logsumexp(-1) - (t.softmax(-1) * z).sum(-1),
    ],
)
def test_normalising_by_logsumexp_in_bf16_is_as_close_to_fp32_as_without_fixkit(loss):
    def outcome(student, dtype):
        teacher = copy.deepcopy(student.to(dtype))
        teacher.head.bias.data += torch.linspace(-0.25, 0.25, 300).bfloat16()
        hidden = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
        with torch.no_grad():
            teacher_logits = teacher.head(hidden.to(dtype))
        losses = loss(student.head(hidden.to(dtype)), teacher_logits)
        losses.mean().backward()
        return losses.detach().float(), student.head.weight.grad.float()

    unpatched, fixed, _ = pair(dtype=torch.bfloat16, vocab=300)
    exact = outcome(copy.deepcopy(unpatched), torch.float32)
    usual, ours = outcome(unpatched, torch.bfloat16), outcome(fixed, torch.bfloat16)
    assert torch.equal(ours[0], usual[0])
    assert (ours[1] - exact[1]).norm() <= 1.05 * (usual[1] - exact[1]).norm()


def test_a_scaler_still_sees_fp16_overflow():
    for model in pair(dtype=torch.float32)[:2]:
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
        with torch.autocast("cpu", torch.float16):
            loss = own_loss(model(IDS).float(), LABELS)
        scaler.scale(loss).backward()
        scaler.step(torch.optim.SGD(model.parameters(), lr=1))
        scaler.update()
        assert scaler.get_scale() == 2.0**29


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["body", "head", "loss", "only the loss"])
def test_activation_checkpointing(inside, reentrant):
    def step(model):
        def wrapped(function, tensor):
            return checkpoint(function, tensor, use_reentrant=reentrant)

        embedded = model.embed(IDS)
        if inside == "body":
            return mixed_loss(model.head(wrapped(model.body, embedded)))
        if inside == "head":
            return mixed_loss(wrapped(lambda x: model.head(model.body(x)).tanh(), embedded))
        if inside == "loss":
            return wrapped(lambda x: mixed_loss(model.head(model.body(x))), embedded)
        return wrapped(mixed_loss, model.head(model.body(embedded)))

    report = compare(step)
    # Logits that enter a checkpoint are materialized; a reentrant one also needs full gradients.
    needs_full_logits = inside == "only the loss" or (reentrant and inside == "head")
    assert statuses(report) == {"not_needed" if needs_full_logits else "fixed"}


@pytest.mark.parametrize("made_in_a_checkpoint", [False, True])
def test_logits_materialized_between_the_two_runs_of_a_checkpoint(made_in_a_checkpoint):
    def loss(logits):
        return own_loss(logits, LABELS) + logits.flatten(0, 1).cumsum(-1).square().mean()

    def step(model):
        logits = checkpoint(model, IDS, use_reentrant=False) if made_in_a_checkpoint else model(IDS)
        return checkpoint(loss, logits, use_reentrant=False)

    compare(step)


@pytest.mark.parametrize("order", [2, 3, "batched"])
def test_higher_derivatives_of_a_loss_that_is_not_linear_in_its_tokens(order):
    outcomes, (ids, labels) = [], batch()
    for model in pair()[:2]:
        losses = F.cross_entropy(model(ids).flatten(0, 1), labels.flatten(), reduction="none")
        value, weight = losses.square().sum(), model.body.weight
        for _ in range(2 if order == 3 else 1):
            value = torch.autograd.grad(value.sum(), weight, create_graph=True)[0].square().sum(0)
        basis = torch.eye(len(value), dtype=value.dtype)
        is_batched = order == "batched"
        outcomes.append(
            torch.autograd.grad(
                value, weight, basis if is_batched else basis.sum(0), is_grads_batched=is_batched
            )
        )
    assert_close(*outcomes)


def test_batched_gradients():
    outcomes = []
    for model in pair()[:2]:
        per_sample = model(IDS).logsumexp(-1).sum(1)
        basis = torch.eye(len(per_sample), dtype=per_sample.dtype)
        outcomes.append(
            torch.autograd.grad(per_sample, model.head.weight, basis, is_grads_batched=True)
        )
    assert_close(*outcomes)


def test_a_second_derivative():
    def step(model):
        loss = mixed_loss(model(IDS))
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in first)

    assert statuses(compare(step)) == {"not_needed"}


def test_backward_twice_through_a_retained_graph():
    def step(model):
        loss = mixed_loss(model(IDS))
        loss.backward(retain_graph=True)
        return 2 * loss

    assert statuses(compare(step)) == {"fixed"}


def test_torch_func_gets_full_logits():
    outcomes = []
    for model in pair()[:2]:

        def loss(weights, model=model):
            return mixed_loss(torch.func.functional_call(model, weights, IDS))

        outcomes.append(torch.func.grad(loss)(dict(model.named_parameters())))
    assert_close(*outcomes)


@pytest.mark.parametrize("config", [{"chunk_tokens": 100}, {"chunk_tokens": 4, "mode": "observe"}])
def test_a_head_that_is_not_deferred_does_not_break_a_compiled_graph(config):
    torch.compiler.reset()
    model, graphs = TinyLM(), []
    report = fix(model, config["chunk_tokens"], mode=config.get("mode", "fix"))
    step = torch.compile(
        lambda: own_loss(model(IDS), LABELS), backend=lambda graph, _: graphs.append(graph) or graph
    )
    step().backward()
    assert len(graphs) == 1
    assert statuses(report) == {"warning" if "mode" in config else "not_needed"}


class WithLoss(TinyLM):
    def forward(self, ids, labels):
        logits = super().forward(ids) / 2
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "fullgraph"), [("aot_eager", False), ("inductor", False), ("aot_eager", True)]
)
def test_torch_compile(backend, fullgraph):
    outcomes = []
    for fixed in (False, True):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = WithLoss()
        report = fix(model) if fixed else None

        def step(ids, labels, model=model):
            loss, logits = model(ids, labels)
            return loss + logits.logsumexp(-1).mean(), logits

        step = torch.compile(step, backend=backend, fullgraph=fullgraph) if fixed else step
        results = []
        for length in (7, 7, 5, 6):
            loss, logits = step(IDS[:, :length], LABELS[:, :length])
            loss.backward()
            results.append((loss, logits.argmax(-1)))
        outcomes.append((results, grads(model)))
    assert_close(outcomes[1], outcomes[0])
    assert statuses(report) == {"not_needed" if fullgraph else "fixed"}
    (finding,) = loss_findings(report)
    assert (finding.setting, finding.topic) == (
        "loss.head" if fullgraph else "loss.chunk_tokens",
        "head",
    )
    assert "fullgraph" in finding.seen if fullgraph else "4" in finding.done.split()
