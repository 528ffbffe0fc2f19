import pytest
import torch
import torch.nn.functional as F

import fixkit
from fixkit.commands.plan.chunked_loss import chunked_loss_bytes
from fixkit.commands.plan.trace import Head
from tests.core.plan.support import allocated_peak


@pytest.mark.parametrize(
    ("tokens", "dtype", "trained"),
    [
        (128, torch.bfloat16, True),
        (384, torch.bfloat16, True),
        (384, torch.bfloat16, False),
        (128, torch.float32, True),
        (384, torch.float32, True),
    ],
)
def test_each_way_is_estimated_close_to_what_the_allocator_records(tokens, dtype, trained):
    head = torch.nn.Linear(256, 3000, bias=False, dtype=dtype).requires_grad_(trained)
    fixkit.apply(head, {"loss": {"head": "", "chunk_tokens": 16}, "report": False})
    hidden = torch.randn(tokens, 256, dtype=dtype, requires_grad=True)
    labels = torch.randint(3000, (tokens,))
    labels[0] = -100
    measured = allocated_peak(lambda: F.cross_entropy(head(hidden).float(), labels).backward())
    estimate = chunked_loss_bytes([Head(tokens, head.weight, dtype)], 16, "cpu")
    assert estimate == pytest.approx(measured, rel=0.15)


def test_a_wide_bf16_head_needs_little_more_than_its_gradient():
    weight = torch.empty(128_256, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    estimate = chunked_loss_bytes([Head(8192, weight, weight.dtype)], None, "cuda")
    assert weight.nbytes < estimate < 1.4 * weight.nbytes
