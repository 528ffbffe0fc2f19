"""The ways to a head's gradients: which one a shape gets, and that each gives torch's result."""

import copy
import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fixkit
from fixkit.fixes.loss.chunked import sizes
from tests.core.loss.support import Meter, TinyLM, fix, grads, pair, statuses
from tests.core.plan.support import allocated_peak

VOCAB = 37


def ids_and_labels(tokens, vocab=VOCAB, ignored=0.3):
    ids, labels = torch.randint(vocab, (2, tokens))
    return ids, labels.masked_fill(torch.rand(tokens) < ignored, -100)


def kl(logits, teacher, reduction="batchmean"):
    return F.kl_div((logits / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction=reduction)


def masked_log_probs(logits, labels):
    picked = logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (picked * (labels > 9)).sum()


REPEATS = torch.tensor([5, 0, 5, 2, 7, 7, 1, 11])
WEIGHTS = torch.linspace(0.5, 2, VOCAB, dtype=torch.float64)
LOSSES = [
    lambda z, t, y: F.cross_entropy(z, y),
    lambda z, t, y: F.cross_entropy(z[:6], y[:6].clamp(min=1)),
    lambda z, t, y: F.cross_entropy(z[6:], y[6:], reduction="sum"),
    lambda z, t, y: F.cross_entropy(z[:-2], y[2:], WEIGHTS, label_smoothing=0.2),
    lambda z, t, y: F.cross_entropy(3 * torch.tanh(z / 3), y, label_smoothing=0.1),
    lambda z, t, y: F.cross_entropy(z[REPEATS], y[:8].clamp(min=3)),
    lambda z, t, y: F.cross_entropy(z[:, :20], y.clamp(max=19)),
    lambda z, t, y: F.cross_entropy(z, y, reduction="none").square().sum(),
    lambda z, t, y: F.cross_entropy(z, y, reduction="none").sum() * 0,
    lambda z, t, y: F.cross_entropy(z, torch.full_like(y, -100), reduction="sum"),
    lambda z, t, y: masked_log_probs(z, y),
    lambda z, t, y: kl(z, t),
    lambda z, t, y: kl(z[1:, :30], t[:-1, :30]),
    lambda z, t, y: (kl(z, t, "none").sum(-1) * (y > 9)).sum(),
    lambda z, t, y: z.logsumexp(-1).square().mean(),
    lambda z, t, y: torch.distributions.Categorical(logits=z, validate_args=False).entropy().sum(),
]


@pytest.mark.parametrize("seed", range(40))
def test_any_losses_on_the_same_logits_give_torchs_gradients(seed):
    """Some are only logged, and the others go into one backward pass or two."""
    rng = random.Random(seed)
    hidden, tied = rng.choice([4, 8, 32]), rng.random() < 0.3
    unpatched, fixed, report = pair(seed, hidden=hidden, tied=tied, bias=rng.random() < 0.5)
    teachers = pair(seed + 1, hidden=6)
    ids, labels = ids_and_labels(21)
    losses = rng.choices(LOSSES if seed % 2 else LOSSES[:-2], k=rng.randint(1, 4))
    passes = [
        {i: rng.uniform(-2, 2) for i in rng.sample(range(len(losses)), rng.randint(1, len(losses)))}
        for _ in range(rng.randint(1, 2))
    ]
    frozen = rng.choice(["", "", "", "head.weight", "embed body"]).split()
    outcomes = []
    for model, teacher in zip((unpatched, fixed), teachers, strict=False):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(tied or not name.startswith(tuple(frozen)))
        logits, teacher_logits = model(ids), teacher(ids).detach()
        values = [loss(logits, teacher_logits, labels) for loss in losses]
        for factors in passes:
            sum(values[i] * factor for i, factor in factors.items()).backward(retain_graph=True)
        outcomes.append((values, grads(model)))
    assert_close(*outcomes)
    assert statuses(report) == {"fixed"}


@pytest.mark.parametrize("direction", ["forward", "reverse", "js"])
@pytest.mark.parametrize("tokens", [12, 40])
def test_blocks_and_chunks_agree_when_split_for_tensor_cores(tokens, direction, monkeypatch):
    def outcome():
        torch.manual_seed(0)
        hidden, weight, bias, *teacher = (
            torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for shape in [(tokens, 16), (VOCAB, 16), (VOCAB,), (tokens, 8), (VOCAB, 8)]
        )
        options = {"bias": bias, "direction": direction, "chunk_tokens": 6}
        loss = fixkit.linear_kl_div(hidden, weight, *teacher, **options)
        return loss, torch.autograd.grad(loss, [hidden, weight, bias])

    expected = outcome()
    monkeypatch.setattr(sizes, "_UNALIGNED_DEVICES", ())
    assert_close(outcome(), expected)


def wide_head(tokens, dtype=torch.bfloat16, hidden=32, vocab=2000, chunk=4):
    torch.manual_seed(0)
    head = torch.nn.Linear(hidden, vocab, bias=False, dtype=dtype)
    loss = {"head": "", "chunk_tokens": chunk}
    fixkit.apply(head, {"loss": loss, "precision": False, "report": False})
    states = torch.randn(tokens, hidden, dtype=dtype, requires_grad=True)
    return head, states, torch.randint(vocab, (tokens,))


def one(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def quarters(logits, labels):
    return sum(map(one, logits.chunk(4), labels.chunk(4)))


def shifted(logits, labels):
    return one(logits, labels) + sum(one(logits[:-k], labels[k:]) for k in (1, 2, 3))


def log_probs(logits, labels):
    return logits.float().log_softmax(-1).gather(1, labels[:, None]).mean()


@pytest.mark.parametrize(
    ("loss", "tokens", "dtype", "matmuls"),
    [
        (one, 16, torch.bfloat16, 3),
        (one, 64, torch.bfloat16, 3.5),
        (one, 64, torch.float16, 3.5),
        (one, 64, torch.float32, 3),
        (log_probs, 32, torch.bfloat16, 3),
        (quarters, 64, torch.bfloat16, 3.5),
        (shifted, 32, torch.float32, 3),
    ],
)
def test_only_the_logits_that_do_not_fit_in_the_gradient_are_computed_twice(
    loss, tokens, dtype, matmuls
):
    head, states, labels = wide_head(tokens, dtype, vocab=200)
    with Meter() as meter:
        loss(head(states), labels).backward()
    assert meter.multiplications == matmuls * tokens * head.weight.numel()


@pytest.mark.parametrize(
    ("tokens", "loss", "dtype"),
    [
        (256, one, torch.bfloat16),
        (64, shifted, torch.bfloat16),
        (192, quarters, torch.bfloat16),
        (64, log_probs, torch.float16),
        (136, shifted, torch.float32),
    ],
)
def test_the_peak_is_one_gradient_of_the_weight_and_little_more(tokens, loss, dtype):
    head, states, labels = wide_head(tokens, dtype, hidden=128, vocab=6000)
    peak = allocated_peak(lambda: loss(head(states), labels).backward())
    assert peak < 1.5 * head.weight.nbytes


def test_a_short_batch_with_any_other_loss_needs_no_fp32_gradient_of_the_weight():
    head, states, _ = wide_head(64, hidden=128, vocab=6000)
    peak = allocated_peak(lambda: head(states).float().logsumexp(-1).mean().backward())
    assert peak < 1.6 * head.weight.nbytes


def test_many_calls_of_a_head_hold_one_gradient_until_the_backward_pass():
    head, states, labels = wide_head(16, hidden=128)
    peak = allocated_peak(lambda: [one(head(states), labels) for _ in range(6)])
    assert peak < 1.5 * head.weight.nbytes


def test_chunk_tokens_bounds_the_logits_in_a_block():
    def peak(chunk):
        head, states, labels = wide_head(512, hidden=8, chunk=chunk)
        return allocated_peak(lambda: one(head(states), labels).backward())

    logits_in_fp32 = 4 * 2000
    assert peak(16) < 3 * 16 * logits_in_fp32 < peak(128) < 3 * 128 * logits_in_fp32


@pytest.mark.parametrize("loss", [one, quarters, shifted, log_probs])
@pytest.mark.parametrize("spread", [0.1, 3, 30])
@pytest.mark.parametrize("tokens", [32, 128])
def test_bf16_is_as_close_to_fp32_as_torch_with_upcast_logits(tokens, spread, loss):
    head, states, labels = wide_head(tokens, hidden=64, vocab=1000, chunk=16)
    states = (states * spread).detach().requires_grad_()
    labels[::2] = F.linear(states, head.weight).argmax(1)[::2]

    def gradients(logits_of, *inputs):
        return torch.autograd.grad(loss(logits_of(*inputs), labels), inputs)

    exact = gradients(F.linear, states.float(), head.weight.float())
    usual = gradients(F.linear, states, head.weight)
    ours = gradients(lambda hidden, weight: head(hidden), states, head.weight)
    for grad, usual_grad, exact_grad in zip(ours, usual, exact, strict=True):
        assert (grad - exact_grad).norm() <= 1.05 * (usual_grad - exact_grad).norm()


def short_pair(**options):
    """Its batch has fewer tokens than the hidden size, so all logits are stored."""
    unpatched, fixed, _ = pair(hidden=32, **options)
    return (unpatched, fixed), *ids_and_labels(21)


def test_a_gradient_that_was_handed_out_is_never_written_again():
    (_, model), ids, labels = short_pair()
    logits = model(ids)
    loss = F.cross_entropy(logits, labels)
    (first,) = torch.autograd.grad(loss, model.head.weight, retain_graph=True)
    before = first.clone()
    (loss + F.cross_entropy(logits[1:], labels[:-1])).backward()
    F.cross_entropy(model(ids), labels).backward()
    assert torch.equal(first, before)


def labels_of_first(labels):
    return torch.cat([labels, torch.full_like(labels, -100)])


PARTLY_READ = {
    "sliced": lambda z, other, y: F.cross_entropy(torch.stack([z, other])[0], y),
    "ignored": lambda z, other, y: F.cross_entropy(torch.cat([z, other]), labels_of_first(y)),
    "only a constant": lambda z, other, y: F.cross_entropy(
        torch.cat([z.detach(), other]), labels_of_first(y)
    ),
}


@pytest.mark.parametrize("loss", PARTLY_READ.values(), ids=PARTLY_READ)
@pytest.mark.parametrize("scaled", [False, True])
def test_a_part_of_a_cat_that_no_loss_reads_gets_zeros_and_not_none(loss, scaled):
    """An optimizer would skip its weight decay and momentum."""
    models, ids, labels = short_pair()
    found = []
    for model in models:
        states = model.embed(ids).detach().requires_grad_()
        scale = torch.ones((), dtype=torch.float64, requires_grad=True)
        other = model.head(states) * (scale if scaled else 1)
        loss(model(ids), other, labels).backward()
        found.append([states.grad, scale.grad, *grads(model)])
    assert_close(*found)


def test_the_gradient_of_a_cat_includes_its_parts_that_take_none():
    models, ids, labels = short_pair()
    both = [torch.cat([model(ids), model(ids.flip(0)).detach()]) for model in models]
    assert_close(*(torch.autograd.grad(F.cross_entropy(z, labels.repeat(2)), z) for z in both))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_hook_that_overwrites_a_shared_gradient_does_not_reach_a_queued_loss(reduction):
    models, ids, labels = short_pair()
    for model in models:
        logits, penalty = model(ids), model.embed(ids).sum(1 if reduction == "none" else None)
        penalty.register_hook(lambda grad: grad.clamp_(-0.1, 0.1))
        (F.cross_entropy(logits, labels, reduction=reduction) + penalty).square().sum().backward()
    assert_close(*map(grads, models))


def test_a_backward_pass_that_was_cut_short_adds_nothing_to_the_next():
    models, ids, labels = short_pair()

    def fail(grad):
        raise KeyError

    for model in models:
        logits = model(ids)
        first, second = F.cross_entropy(logits, labels), F.cross_entropy(logits[1:], labels[:-1])
        with first.register_hook(fail), pytest.raises(KeyError):
            (first + second).backward(retain_graph=True)
        first.backward()
    assert_close(*map(grads, models))


@pytest.mark.parametrize("fails", [False, True])
def test_a_backward_pass_that_never_reaches_the_head_leaves_nothing_behind(fails):
    (_, model), ids, _ = short_pair()
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    logits = model(ids)
    head = weakref.ref(logits.lazy_storage.node.saved_head)
    loss = (logits * scale).logsumexp(-1).sum()
    if fails:
        logits.grad_fn.register_prehook(lambda _: {}[0])
        with pytest.raises(KeyError):
            loss.backward()
    else:
        torch.autograd.grad(loss, scale)
    del logits, loss
    torch.ones(1, requires_grad=True).backward()  # The engine forgets a failed pass only now.
    gc.collect()
    assert head() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_functions_teacher_may_change_before_the_backward_pass(dtype):
    def gradients(change):
        head, states, _ = wide_head(24, dtype, vocab=200)
        teacher = -head.weight.detach()
        loss = fixkit.linear_kl_div(states, head.weight, states.detach(), teacher)
        change(teacher.data)
        return torch.autograd.grad(3 * loss, [states, head.weight])

    assert_close(gradients(torch.Tensor.zero_), gradients(torch.clone), rtol=0, atol=0)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_divergence_in_bf16_is_as_close_to_fp32_as_torch_with_upcast_logits(direction):
    head, states, _ = wide_head(100, hidden=64, vocab=1000)
    states = (3 * states).detach().requires_grad_()
    teacher = states.detach(), head.weight.detach() + 0.02 * torch.randn_like(head.weight)

    def plain(*inputs):
        both = F.linear(*inputs), F.linear(*(part.to(inputs[0].dtype) for part in teacher))
        log_q, log_p = (logits.float().log_softmax(-1) for logits in both)
        pair = (log_q, log_p) if direction == "forward" else (log_p, log_q)
        return F.kl_div(*pair, reduction="batchmean", log_target=True)

    def ours(*inputs):
        return fixkit.linear_kl_div(*inputs, *teacher, direction=direction, chunk_tokens=10)

    narrow, wide = (states, head.weight), (states.float(), head.weight.float())
    runs = (ours, narrow), (plain, narrow), (plain, wide)
    found = [torch.autograd.grad(loss(*inputs) / 3, inputs) for loss, inputs in runs]
    for grad, usual, exact in zip(*found, strict=True):
        assert (grad - exact).norm() <= 1.05 * (usual - exact).norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_calls_that_are_checkpointed_or_not_may_come_in_any_order(reentrant):
    models, ids, labels = short_pair()
    for model in models:

        def loss(states, model=model):
            return F.cross_entropy(model.head(states), labels)

        states = model.embed(ids)
        losses = [
            loss(states),
            checkpoint(loss, 2 * states, use_reentrant=reentrant),
            loss(-states),
        ]
        sum(losses).backward()
    assert_close(*map(grads, models))


@pytest.mark.parametrize("tokens", [21, 100])
def test_fp32_weights_under_autocast_store_twice_as_many_logits(tokens):
    torch.manual_seed(0)
    unpatched = TinyLM(hidden=16)
    fix(fixed := copy.deepcopy(unpatched))
    ids, labels = ids_and_labels(tokens, ignored=0)
    for model in (unpatched, fixed):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(ids)
        with Meter() as meter:
            one(logits, labels).backward()
    for ours, usual in zip(grads(fixed), grads(unpatched), strict=True):
        assert (ours - usual).norm() <= torch.finfo(torch.bfloat16).eps * usual.norm()
    in_head = meter.multiplications - 2 * tokens * fixed.body.weight.numel()
    assert in_head == (3 * tokens + max(tokens - 32, 0)) * fixed.head.weight.numel()


def test_fp16_gradients_are_computed_with_the_loss_scale_in_them():
    head, states, labels = wide_head(64, torch.float16, vocab=200)
    inputs = states, head.weight
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    exact = torch.autograd.grad(one(F.linear(*wide), labels), wide)
    ours = torch.autograd.grad(one(head(states), labels) / 2**20 * 2**26, inputs)
    for grad, expected in zip(ours, exact, strict=True):
        assert (grad / 2**6 - expected).norm() <= torch.finfo(torch.float16).eps * expected.norm()
    overflowed = torch.autograd.grad(one(head(states), labels) * 2.0**30, head.weight)
    assert not overflowed[0].isfinite().all()


@pytest.mark.parametrize(("tokens", "deferred"), [(511, False), (512, True)])
def test_a_short_batch_is_deferred_from_half_the_hidden_size(tokens, deferred):
    weight = torch.empty(32_064, 1024, dtype=torch.bfloat16, device="meta", requires_grad=True)
    assert sizes.chunking_saves_memory(tokens, 384, weight, weight.dtype) == deferred
