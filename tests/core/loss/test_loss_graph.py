"""Which losses are recognised as one cross-entropy, with the logits full and deferred."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fixkit
from fixkit.common.loss_graph import cross_entropy_info, without_loss_scale
from tests.core.loss.support import VOCAB, batch, grads, pair

WEIGHTS = torch.linspace(0, 2, VOCAB)


def flat(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def per_token(z, y):
    return flat(z, y, reduction="none").view(y.shape)


def in_place(z, y):
    loss = 0 + flat(z, y).clone()
    loss *= 4
    return loss.div_(4).half().float().reshape(1).squeeze()


MEANS = {
    "flat": flat,
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "other ignore_index": lambda z, y: flat(z, y.masked_fill(y < 0, 99), ignore_index=99),
    "smoothed": lambda z, y: flat(z, y, label_smoothing=0.1),
    "smoothed, transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, label_smoothing=0.1),
    "sum over count": lambda z, y: flat(z, y, reduction="sum") / (y >= 0).sum(),
    "tokens over count": lambda z, y: per_token(z, y).sum() / (y >= 0).sum(),
    "masked tokens": lambda z, y: (per_token(z, y.clamp(min=0)) * (y >= 0)).sum() / (y >= 0).sum(),
    "selected tokens": lambda z, y: per_token(z, y)[y >= 0].mean(),
    "broadcast": lambda z, y: (flat(z, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "casts and constants": in_place,
}
OTHERS = {
    "with a penalty": lambda z, y: flat(z, y) + 1e-3 * z.logsumexp(-1).mean(),
    "with another of its kind": lambda z, y: (flat(z, y) + flat(z / 2, y)) / 2,
    "a mean of samples' means": lambda z, y: (per_token(z, y).sum(1) / (y >= 0).sum(1)).mean(),
    "padding in the count": lambda z, y: per_token(z, y).mean(),
    "a sum": lambda z, y: flat(z, y, reduction="sum"),
    "a broadcast sum": lambda z, y: (per_token(z, y).sum() * (y >= 0)).sum() / (y >= 0).sum(),
    "halved": lambda z, y: flat(z, y) / 2,
    "inverted": lambda z, y: 1 / flat(z, y),
    "a divisor": lambda z, y: torch.tensor(1.0) / flat(z, y),
    "perplexity": lambda z, y: flat(z, y).exp(),
    "squared": lambda z, y: flat(z, y) * flat(z, y),
    "squared error": lambda z, y: z.square().mean(),
    "detached": lambda z, y: flat(z, y).detach(),
    "no tensor": lambda z, y: {"loss": flat(z, y)},
}


@pytest.fixture(params=[0, 1], ids=["full", "deferred"])
def model(request):
    return pair(dtype=torch.float32)[request.param]


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_shows_its_count_and_keeps_its_gradient(model, name):
    ids, labels = batch()
    MEANS[name](model(ids), labels).backward()
    expected = grads(model)
    model.zero_grad()

    loss = MEANS[name](model(ids), labels)
    info = cross_entropy_info(loss)
    assert (info.targets, info.classes) == ((labels >= 0).sum(), VOCAB)
    assert float(info.scale * info.targets) == pytest.approx(1, rel=1e-6)
    loss.backward()
    assert_close(grads(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", OTHERS)
def test_no_other_loss_passes_for_a_mean(model, name):
    ids, labels = batch()
    info = cross_entropy_info(OTHERS[name](model(ids), labels))
    assert info is None or float(info.scale * info.targets) != pytest.approx(1, rel=1e-3)


def test_class_weights_count_in_place_of_label_tokens(model):
    ids, labels = batch()
    info = cross_entropy_info(flat(model(ids), labels, weight=WEIGHTS))
    assert_close(info.targets, WEIGHTS[labels[labels >= 0]].sum())
    assert_close(info.scale, 1 / info.targets)


def test_the_chunked_function_is_recognised():
    labels = batch()[1]
    hidden, weight = torch.randn(*labels.shape, 4), torch.randn(VOCAB, 4, requires_grad=True)
    info = cross_entropy_info(fixkit.linear_cross_entropy(hidden, weight, labels))
    assert info.targets == (labels >= 0).sum()


def test_tensors_that_a_hook_gives_back_only_once_are_not_read():
    logits = torch.zeros(5, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: [tensor], list.pop):
        loss = F.cross_entropy(logits, torch.zeros(5).long(), reduction="sum") / torch.tensor(5)
        assert cross_entropy_info(loss) is None
        loss.backward()


def test_a_count_stays_exact_in_half_precision():
    logits = torch.zeros(1001, 3, dtype=torch.bfloat16, requires_grad=True)
    assert cross_entropy_info(F.cross_entropy(logits, torch.zeros(1001).long())).targets == 1001


def test_a_loss_scale_is_read_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        assert without_loss_scale(torch.ones((), requires_grad=True).exp() / 4, [4])[1] == 0.25
