import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from fixkit.fixes.loss.chunked import triton_dispatch, triton_kernels
from tests.core.newest_stack.kernel_checks import OPS
from tests.processes import run

pytestmark = pytest.mark.slow


def test_the_kernels_agree_with_torch():
    env = {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    checks = Path(__file__).with_name("kernel_checks.py")
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", checks, env=env).stdout


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("name", "dtype", "backward"),
    [
        ("cross-entropy", "bf16", True),
        ("cross-entropy", "fp16", False),
        ("every option", "fp32", True),
        ("forward, scaled", "bf16", True),
        ("forward, scaled", "fp16", False),
        ("reverse, capped", "fp16", True),
        ("js, capped", "fp32", True),
        ("every option", "bf16", "block"),
        ("js, capped", "bf16", "block"),
    ],
)
def test_the_kernels_compile(name, dtype, backward, capability):
    loss = "kl_div" if "," in name else "cross_entropy"
    kernel = getattr(triton_kernels, loss + "_block" * (backward == "block") + "_kernel")
    arguments = triton_dispatch.TritonOp(OPS[name]).arguments
    arguments.update(BACKWARD=backward, BLOCK=triton_dispatch.BLOCK)
    constants = {key: arguments[key] for key in kernel.arg_names if key.isupper()}
    types = {
        **dict.fromkeys(["weights", "grad_output", "losses", "statistics"], "*fp32"),
        **dict.fromkeys(["logits", "teacher_logits"], f"*{dtype}"),
        **dict.fromkeys(["width", "stride", "teacher_stride"], "i32"),
        **dict.fromkeys(constants, "constexpr"),
        "labels": "*i64",
    }
    signature = {key: types.get(key, "fp32") for key in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    target = GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options={"num_warps": triton_dispatch.WARPS})
    assert f"sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
