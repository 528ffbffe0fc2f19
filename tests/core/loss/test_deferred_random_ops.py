"""Random chains of operations give the same values and gradients on deferred and full logits."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.core.loss.support import backward, batch, grads, pair, use_of


def any_axis(z, rng):
    return rng.choice([-1, -1, rng.randrange(z.dim())])


def operand(z, rng, learned):
    shape = [rng.choice([1, size]) for size in z.shape][rng.randrange(z.dim() + 1) :]
    tensor = torch.randn(shape, dtype=z.dtype).requires_grad_(rng.random() < 0.5)
    learned.append(tensor)
    return tensor


def cut(z, rng):
    axis = rng.randrange(z.dim())
    index = slice(rng.choice([0, 0, 1]), rng.choice([None, -1]), rng.choice([1, 1, 1, 2]))
    return z[(slice(None),) * axis + (index,)] if z.shape[axis] > 3 else z


def without_grad(z):
    with torch.no_grad():
        return z * 2


def labels_for(z, axis):
    shape = list(z.shape)
    width = shape.pop(axis)
    labels = torch.randint(width, shape)
    return labels.masked_fill(torch.rand(shape) < 0.2, -100)


# Each takes a tensor, another of the same shape, a random source and the list of operands.
KEEPING = [
    lambda z, other, rng, _: z * rng.uniform(-2, 2),
    lambda z, other, rng, _: 1.5 - z / 3,
    lambda z, other, rng, _: z.tanh(),
    lambda z, other, rng, _: z.clamp(-1, 2),
    lambda z, other, rng, _: z.softmax(any_axis(z, rng)),
    lambda z, other, rng, _: z.log_softmax(any_axis(z, rng)),
    lambda z, other, rng, _: z + other,
    lambda z, other, rng, _: z * other.sigmoid(),
    lambda z, other, rng, _: torch.where(other > 0.1, z, other),
    lambda z, other, rng, learned: z * operand(z, rng, learned),
    lambda z, other, rng, learned: operand(z, rng, learned) - z,
    lambda z, other, rng, learned: z.masked_fill(operand(z, rng, learned) > 0.5, -3),
    lambda z, other, rng, _: z - z.logsumexp(any_axis(z, rng), keepdim=True),
    lambda z, other, rng, _: cut(z, rng),
    lambda z, other, rng, _: z.transpose(0, rng.randrange(z.dim())),
    lambda z, other, rng, _: z.reshape(-1, z.shape[-1]),
    lambda z, other, rng, _: z.unsqueeze(0).expand(2, *z.shape),
    lambda z, other, rng, _: z[rng.randrange(len(z))] if z.dim() > 1 else z,
    lambda z, other, rng, _: z[torch.randint(len(z), (5,))],
    lambda z, other, rng, _: torch.cat([z, other], rng.randrange(z.dim())),
    lambda z, other, rng, _: torch.stack([other, z], rng.randrange(z.dim())),
    lambda z, other, rng, _: torch.stack([other, z]).logsumexp(0),
    lambda z, other, rng, _: z.contiguous(),
    lambda z, other, rng, _: z.clone(),
    lambda z, other, rng, _: z.detach(),
    lambda z, other, rng, _: without_grad(z),
    lambda z, other, rng, _: z.flip(0),
    lambda z, other, rng, _: z.mul_(0.5),
    lambda z, other, rng, _: z.add_(other.tanh()),
    lambda z, other, rng, learned: z.sub_(operand(z, rng, learned)),
]
REMOVING = [
    lambda z, rng: z.sum(),
    lambda z, rng: z.mean(any_axis(z, rng), keepdim=rng.random() < 0.5),
    lambda z, rng: z.logsumexp(any_axis(z, rng)),
    lambda z, rng: z.square().sum((0, -1)) if z.dim() > 1 else z.sum(0),
    lambda z, rng: z.gather(-1, labels_for(z, -1).clamp(min=0).unsqueeze(-1)),
    lambda z, rng: F.cross_entropy(z, labels_for(z, min(z.dim() - 1, 1)), reduction="none"),
    lambda z, rng: F.cross_entropy(
        z.reshape(-1, z.shape[-1]), labels_for(z, -1).flatten(), reduction="sum"
    ),
    lambda z, rng: z.cumsum(-1),
]


def run(models, seed, uses=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ids, _ = batch(seed)
    pool, learned, results = [model(ids) for model in models], [], []
    if uses is not None:
        uses += map(use_of, pool)
    for _ in range(rng.randrange(1, 9)):
        z = rng.choice([pool[-1], rng.choice(pool)])
        other = rng.choice([tensor for tensor in pool if tensor.shape == z.shape])
        pool.append(rng.choice(KEEPING)(z, other, rng, learned))
        if rng.random() < 0.25:
            results.append(rng.choice(REMOVING)(rng.choice(pool), rng))
    results.append(rng.choice(REMOVING)(pool[-1], rng))
    backward(results)
    return results, grads(*models), [tensor.grad for tensor in learned]


def check(seed):
    """Return whether the chain ran with no full logits, or None if torch itself rejects it."""
    first, second = pair(seed), pair(seed + 1, hidden=5, tied=True)
    try:
        expected = run([first[0], second[0]], seed)
    except RuntimeError:  # A write to an expanded tensor, or to one that backward needs.
        return None
    uses = []
    found = run([first[1], second[1]], seed, uses)
    assert_close(found, expected, msg=lambda text: f"{seed}: {text}")
    return not any(use.is_full for use in uses)


@pytest.mark.parametrize("block", range(6))
def test_random_chains(block):
    outcomes = [check(seed) for seed in range(block * 100, block * 100 + 100)]
    assert outcomes.count(True) >= 20
    assert outcomes.count(False) >= 20
