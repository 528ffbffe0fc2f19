"""Small views of deferred logits are ordinary tensors that share their writes with the logits."""

import contextlib
import random

import pytest
import torch
from torch.testing import assert_close

from tests.core.loss.support import (
    Meter,
    TinyLM,
    backward,
    batch,
    fix,
    grads,
    own_loss,
    pair,
    statuses,
    use_of,
)

IDS, LABELS = batch()
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("mode", MODES)
def test_a_token_and_its_entries_are_ordinary_tensors(mode):
    outcomes = []
    for model in pair()[:2]:
        with mode():
            logits = model(IDS)
            last = logits[0, -1]
            views = [last, last[3], logits[1, 2, 3], logits[2][4][5:9], logits.view(-1)[40]]
            assert {type(view) for view in views} == {torch.Tensor}
            choices = torch.tensor([last[i].detach() for i in (4, 5, 6)])
            backward(views)
        outcomes.append((views, choices, [view.requires_grad for view in views], grads(model)))
    assert_close(*outcomes)


def test_looking_at_a_token_leaves_the_step_chunked():
    _, model, report = pair()
    logits = model(IDS)
    seen = logits.detach()
    looked_at = [seen[0, -1], seen[1, 2, 3].item(), seen[:, 0]]
    own_loss(logits, LABELS).backward()
    assert type(looked_at[-1]) is torch.Tensor
    assert statuses(report) == {"fixed"}


def test_a_loss_on_the_last_tokens_is_chunked():
    _, model, report = pair()
    torch.nn.functional.cross_entropy(model(IDS)[:, -1], IDS[:, 0]).backward()
    assert statuses(report) == {"fixed"}


def test_a_loop_over_all_tokens_costs_a_few_heads_at_most():
    model = TinyLM()
    fix(model, chunk=64)
    ids = IDS.repeat(2, 9)
    with torch.no_grad():
        logits = model(ids)
        with Meter() as meter:
            scores = [logits[b, t, 3] for b in range(6) for t in range(63)]
    assert meter.multiplications <= 2 * ids.numel() * model.head.weight.numel()
    assert_close(torch.tensor(scores), logits[..., 3].flatten())


def test_a_learned_write_to_logits_that_take_no_gradient():
    outcomes = []
    for model in pair()[:2]:
        learned = torch.ones((), requires_grad=True)
        logits = model.requires_grad_(False)(IDS)
        logits[:, -1] += learned
        logits[1, 2, 3] = learned * 2
        own_loss(logits, IDS).backward()
        outcomes.append(learned.grad)
    assert_close(*outcomes)
    with pytest.raises(RuntimeError, match="modified inplace"):  # Never a wrong gradient.
        model(IDS)[1, 2][3] += learned


def test_a_copy_of_a_view_is_no_view():
    with torch.no_grad():
        logits = pair()[1](IDS)
    use = use_of(logits)
    logits[:, -1].contiguous().zero_()
    logits[:, -1].reshape(-1).zero_()
    assert logits.abs().amin() > 0
    assert not use.is_full


VIEWS = [
    lambda z, rng: z[rng.randrange(len(z))],
    lambda z, rng: z[-1],
    lambda z, rng: z.select(z.dim() // 2, -1),
    lambda z, rng: z[..., rng.randrange(z.shape[-1])],
    lambda z, rng: z[(0,) * (z.dim() - 1)],
    lambda z, rng: z[(-1,) * z.dim()],
    lambda z, rng: z[len(z) // 2 :: rng.choice([1, 2])],
    lambda z, rng: z.reshape(-1)[z.numel() // 3 : z.numel() // 3 + 50],
    lambda z, rng: z.reshape(-1, z.shape[-1])[-3:],
    lambda z, rng: z.transpose(0, -1),
    lambda z, rng: z.contiguous(),
    lambda z, rng: z.detach(),
    lambda z, rng: z * 2,
]
WRITES = [
    lambda z: z.mul_(0.5),
    lambda z: z.add_(1),
    lambda z: z.data.sub_(2),
    lambda z: z.__setitem__((-1,) * min(z.dim(), 2), 3.0),
    lambda z: z.copy_(z.sin()),
]


def run(model, seed):
    rng = random.Random(seed)
    with rng.choice([contextlib.nullcontext, *MODES])():
        pool, results = [model(IDS)], []
        for _ in range(rng.randrange(3, 12)):
            z = rng.choice([pool[0], pool[-1], rng.choice(pool)])
            if rng.random() < 0.3:
                rng.choice(WRITES)(z)
            elif z.dim():
                pool.append(rng.choice(VIEWS)(z, rng))
            if rng.random() < 0.2:
                results.append(rng.choice(pool).sum())
        rng.shuffle(pool)
        results += [z.clone() for z in pool]
        backward(results)
    return results, grads(model)


@pytest.mark.parametrize("block", range(2))
def test_random_views_and_writes(block):
    compared = 0
    for seed in range(block * 100, block * 100 + 100):
        unpatched, fixed, _ = pair(seed)
        try:
            expected = run(unpatched, seed)
        except RuntimeError:  # A write to a tensor that backward needs.
            continue
        assert_close(run(fixed, seed), expected, msg=lambda text, seed=seed: f"{seed}: {text}")
        compared += 1
    assert compared >= 80
