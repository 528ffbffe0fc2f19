"""Logits that Accelerate's hooks, or the user's code, move to another device stay deferred."""

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fixkit
from tests.core.loss.support import backward, statuses
from tests.device.loop import CHUNKED, VOCAB, Model, batch, mean_loss
from tests.device.simulator import DEVICE, OTHER_DEVICE
from tests.hf import tiny


def spread(model, first="embed"):
    names = [name for name, _ in model.named_children()]
    device_map = {name: DEVICE if name == first else OTHER_DEVICE for name in names}
    return accelerate.dispatch_model(model, device_map, main_device=DEVICE)


def distillation(logits, labels, teacher_device):
    with torch.no_grad():
        teacher = Model(8).to(teacher_device)
        if type(logits) is not torch.Tensor:
            fixkit.apply(teacher, CHUNKED)
        probs = teacher(batch(1, teacher_device)[0]).to(DEVICE).softmax(-1)
    terms = F.kl_div(logits.log_softmax(-1), probs, reduction="none")
    return (terms * (labels >= 0)[..., None]).sum()


def learned_scale(logits, labels):
    scales = [torch.full(s, 1.5, device=DEVICE, requires_grad=True) for s in [(), (VOCAB,)]]
    loss = mean_loss(logits / scales[0] * scales[1], labels)
    return loss, torch.autograd.grad(loss, scales, retain_graph=True)


USES = {
    "own loss": mean_loss,
    "masked": lambda z, labels: F.cross_entropy(z[labels >= 0], labels[labels >= 0]),
    "log-probs": lambda z, labels: z.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]),
    "metrics": lambda z, labels: (mean_loss(z, labels), z.topk(2), z.detach()[0, -1] * 1),
    "cat": lambda z, _: torch.cat([z[0], z[1:].flatten(0, 1) * 2]).logsumexp(-1),
    "learned scale": learned_scale,
    "teacher on the first device": lambda z, labels: distillation(z, labels, DEVICE),
    "teacher beside the head": lambda z, labels: distillation(z, labels, OTHER_DEVICE),
    "in full": lambda z, labels: (mean_loss(z, labels), z.sort().values),
}


@pytest.mark.parametrize("use", USES)
def test_a_loss_on_the_first_device(use):
    outcomes, (ids, labels) = [], batch(0)
    for config in (None, CHUNKED):
        model = spread(Model())
        report = config and fixkit.apply(model, config)
        logits = model(ids)
        assert (str(logits.device), str(model.head.weight.device)) == (DEVICE, OTHER_DEVICE)
        result = USES[use](logits, labels)
        backward([part.cpu() for part in torch.utils._pytree.tree_leaves(result)])
        outcomes.append((result, [parameter.grad for parameter in model.parameters()]))
    assert_close(*outcomes)
    assert statuses(report) == {"not_needed" if use == "in full" else "fixed"}


def test_the_model_s_own_loss():
    outcomes = []
    for config in (None, CHUNKED):
        model = spread(tiny.llama(num_hidden_layers=1), first="model")
        report = config and fixkit.apply(model, config)
        ids = batch(0)[0] % model.config.vocab_size
        output = model(ids, labels=ids)
        output.loss.backward()
        outcomes.append((output.loss, output.logits.amax(-1), model.lm_head.weight.grad))
    assert_close(*outcomes)
    assert statuses(report) == {"fixed"}


def test_a_move_to_the_host_holds_nothing_on_the_device():
    model = Model().to(DEVICE)
    fixkit.apply(model, CHUNKED)
    assert type(model(batch(0)[0]).cpu()) is torch.Tensor
