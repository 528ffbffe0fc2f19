"""Checks of the Triton kernels: on a GPU if there is one, and else in Triton's interpreter.

Triton chooses its interpreter when it is imported, so test_triton_kernels.py runs these in a new
process.
"""

import pytest
import torch
from torch.testing import assert_close

import fixkit
from fixkit.fixes.loss.chunked import triton_dispatch
from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp
from fixkit.fixes.loss.chunked.kl_div import KLDivOp
from fixkit.fixes.loss.chunked.transform import Transform
from tests.core.loss.support import batch, grads, own_loss, pair, statuses, summary

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 150
LABELS = torch.tensor([0, 77, WIDTH - 1], device=DEVICE)
WEIGHTS = torch.linspace(0.1, 2, WIDTH, device=DEVICE)
PLAIN, SCALED, CAPPED = Transform(), Transform(0.5), Transform.of(2.0, 30.0)
OPS = {
    "cross-entropy": CrossEntropyOp(LABELS, PLAIN),
    "scaled": CrossEntropyOp(LABELS, SCALED),
    "capped": CrossEntropyOp(LABELS, CAPPED),
    "smoothed": CrossEntropyOp(LABELS, PLAIN, 0.1),
    "every option": CrossEntropyOp(LABELS, CAPPED, 0.1, 0.01, WEIGHTS),
    **{
        f"{direction}, {name}": KLDivOp(*transforms, direction, 0.3)
        for direction in ("forward", "reverse", "js")
        for name, transforms in {"scaled": (SCALED, PLAIN), "capped": (CAPPED, CAPPED)}.items()
    },
}


@pytest.fixture(autouse=True)
def _kernels_on(monkeypatch):
    monkeypatch.setattr(triton_dispatch, "KERNEL_DEVICES", {DEVICE})
    monkeypatch.setattr(triton_dispatch, "BLOCK", 64)  # Two full blocks and a part of one.
    monkeypatch.setattr(triton_dispatch, "GRADIENT_BLOCK", 64)
    monkeypatch.setattr(triton_dispatch, "_failures", {})


def outcome(op, logits, grad_output):
    logits = [part.clone() for part in logits]
    (loss,) = op(logits, slice(0, 3), grad_output)
    return loss if grad_output is None else (loss, logits[0])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", OPS)
def test_a_kernel_equals_the_torch_path(name, dtype, backward):
    op = OPS[name]
    torch.manual_seed(0)
    logits = (3 * torch.randn(2, 3, WIDTH)).to(DEVICE, dtype)
    if not getattr(op, "smoothing", 0):
        logits[:, :, 5] = -torch.inf
    logits = list(logits[: 1 if isinstance(op, CrossEntropyOp) else 2])
    grad_output = torch.tensor([1.0, -0.5, 3.0], device=DEVICE) if backward else None
    assert_close(
        outcome(triton_dispatch.TritonOp(op), logits, grad_output), outcome(op, logits, grad_output)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", OPS)
def test_the_kernels_for_blocks_give_the_gradient_of_whole_tokens(name, dtype):
    torch.manual_seed(0)
    logits = (3 * torch.randn(2, 3, WIDTH + 2)).to(DEVICE, dtype)[..., :WIDTH]
    logits = list(logits[: 1 if isinstance(OPS[name], CrossEntropyOp) else 2])
    grad_output = torch.tensor([1.0, -0.5, 3.0], device=DEVICE)
    expected = outcome(OPS[name], logits, grad_output)[1]
    op = triton_dispatch.TritonOp(OPS[name])
    statistics = op.loss_and_statistics(logits, slice(0, 3), None)[1]
    for block in (slice(0, 70), slice(70, WIDTH)):
        parts = [part[:, block] for part in logits]
        op.block_gradient(parts, block.start, WIDTH, statistics, grad_output)
    if at_labels := op.label_gradient(slice(0, 3), statistics, grad_output):
        logits[0][range(3), at_labels[0]] = at_labels[1].to(dtype)
    assert_close(logits[0], expected)


@pytest.mark.parametrize("name", ["cross-entropy", "forward, scaled"])
def test_a_kernel_does_not_hide_a_nan(name):
    logits = torch.zeros(2, 3, WIDTH, device=DEVICE)
    logits[0, 1, 9] = torch.nan
    logits = list(logits[: 1 if name == "cross-entropy" else 2])
    assert outcome(triton_dispatch.TritonOp(OPS[name]), logits, None).isnan().tolist() == [0, 1, 0]


def train_step():
    *models, report = pair(dtype=torch.float32)
    ids, labels = (tensor.to(DEVICE) for tensor in batch())
    for model in models:
        own_loss(model.to(DEVICE)(ids), labels).backward()
    assert_close(grads(models[1]), grads(models[0]))
    return report


def test_losses_use_the_kernels_once_they_have_passed_the_check():
    assert statuses(train_step()) == {"fixed"}
    hidden, weight = torch.randn(2, 9, 4, device=DEVICE)
    assert_close(fixkit.linear_kl_div(hidden, weight, hidden, weight).item(), 0.0)
    inputs, labels = (hidden.requires_grad_(), weight.requires_grad_()), LABELS.repeat(3) % 9
    by_blocks = fixkit.linear_log_probs(*inputs, labels, chunk_tokens=4)
    plain = -torch.nn.functional.cross_entropy(hidden @ weight.T, labels, reduction="none")
    assert_close(*(torch.autograd.grad(losses.sum(), inputs) for losses in (by_blocks, plain)))
    assert list(triton_dispatch._failures.values()) == [None] * 3


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("BLOCK", 3, "failed"),
        ("_transform_arguments", lambda _: {"inner": 1.1, "cap": 1.0, "CAPPED": False}, "another"),
    ],
)
def test_a_faulty_kernel_is_replaced_with_a_warning(name, value, cause, monkeypatch):
    monkeypatch.setattr(triton_dispatch, name, value)
    with pytest.warns(RuntimeWarning, match=f"Triton kernel .*{cause}"):
        kernel, head = summary(train_step())
    assert kernel[:2] == ("warning", "loss")
    assert kernel[2].startswith("triton kernel")
    assert head == ("fixed", "loss.chunk_tokens", "head")
