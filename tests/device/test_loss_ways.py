"""The ways to a head's gradients on an accelerator: alignment, syncs and results."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fixkit
from tests.device import monitor
from tests.device.simulator import DEVICE

HIDDEN, VOCAB = 16, 101


class RowStrides(TorchDispatchMode):
    """Collects the leading dimensions of all matrices in matmuls."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            matrices = (*args[-2:], result)
            self.seen |= {max(one.stride()) for one in matrices if min(one.shape) >= 8}
        return result


def one(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def per_token(logits, labels):
    return F.cross_entropy(logits.float(), labels, reduction="none").square().mean()


def two(logits, labels):
    return one(logits, labels) + one(logits[1:], labels[:-1])


def not_fused(logits, labels):
    return logits.float().logsumexp(-1).mean()


@pytest.mark.parametrize(("loss", "syncs"), [(one, 1), (per_token, 1), (two, 3), (not_fused, 1)])
@pytest.mark.parametrize(("tokens", "trained"), [(13, True), (45, True), (301, True), (45, False)])
def test_matmuls_are_aligned_for_any_number_of_tokens_and_vocabulary(tokens, trained, loss, syncs):
    torch.manual_seed(0)
    head = torch.nn.Linear(HIDDEN, VOCAB, dtype=torch.bfloat16)
    head.weight.requires_grad_(trained)
    hidden, labels = torch.randn(tokens, HIDDEN).bfloat16(), torch.randint(VOCAB, (tokens,))
    labels[2] = -100

    def gradients(logits_of, hidden, labels, *parameters):
        inputs = [hidden.requires_grad_(), *(p for p in parameters if p.requires_grad)]
        return torch.autograd.grad(loss(logits_of(hidden), labels), inputs)

    wide = [parameter.float() for parameter in head.parameters()]
    exact = gradients(lambda states: F.linear(states, *wide), hidden.float(), labels, *wide)
    fixkit.apply(head.to(DEVICE), {"loss": {"head": "", "chunk_tokens": 11}, "report": False})
    arguments = head, hidden.to(DEVICE), labels.to(DEVICE), *head.parameters()
    with RowStrides() as strides:
        gradients(*arguments)
    with monitor.as_on_mps(), monitor.counting_syncs() as waits:
        ours = gradients(*arguments)
    assert strides.seen
    assert all(stride % 8 == 0 for stride in strides.seen)
    assert len(waits) <= syncs
    for grad, expected in zip(ours, exact, strict=True):
        assert (grad.cpu() - expected).norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()
