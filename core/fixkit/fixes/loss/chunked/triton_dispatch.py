"""Chooses the Triton kernel for a chunk op, once it has agreed with torch on that device."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp
from fixkit.fixes.loss.chunked.kl_div import Direction, KLDivOp, restore_inf
from fixkit.fixes.loss.chunked.linear import HeadSlice
from fixkit.fixes.loss.chunked.loop import FusedOp
from fixkit.fixes.loss.chunked.positions import Positions
from fixkit.fixes.loss.chunked.sizes import row_stride
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.torch_utils import without_autocast
from fixkit.report.finding import Finding, Notify

TorchOp = CrossEntropyOp | KLDivOp

KERNEL_DEVICES = {"cuda"}
BLOCK, WARPS = 4096, 16
GRADIENT_BLOCK = 1024
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_failures: dict[Hashable, str | None] = {}


class TritonOp(FusedOp):
    """Computes what a torch op does, in one kernel launch a chunk or block."""

    accepts_strided = False

    def __init__(self, chunk_op: TorchOp) -> None:
        self._torch_op = chunk_op
        self._weights: Tensor | None = None
        self.arguments: dict[str, Any]
        if isinstance(chunk_op, CrossEntropyOp):
            if chunk_op.class_weights is not None:
                weights = chunk_op.class_weights.float()
                self._weights = torch.cat([weights, weights.mean(0, keepdim=True)])
            self.arguments = {
                **_transform_arguments(chunk_op.transform),
                "smoothing": float(chunk_op.smoothing),
                "z_loss": float(chunk_op.z_loss),
                "SMOOTHED": chunk_op.smoothing != 0,
                "WEIGHTED": self._weights is not None,
            }
        else:
            self.arguments = {
                **_transform_arguments(chunk_op.student),
                **_transform_arguments(chunk_op.teacher, "teacher_"),
                "beta": float(chunk_op.beta),
                "DIRECTION": get_args(Direction).index(chunk_op.direction),
            }

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return True

    def loss_and_statistics(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        from fixkit.fixes.loss.chunked import triton_kernels

        num_tokens, width = logits[0].shape
        losses = logits[0].new_empty(num_tokens, dtype=torch.float32)
        # A pointer that a variant never reads still has to be one; ``losses`` stands in.
        if isinstance(self._torch_op, CrossEntropyOp):
            kernel, statistics = (
                triton_kernels.cross_entropy_kernel,
                losses.new_empty(num_tokens, 3),
            )
            weights = losses if self._weights is None else self._weights
            inputs = [logits[0], self._torch_op.labels[positions].contiguous(), weights]
        else:
            kernel, statistics = triton_kernels.kl_div_kernel, losses.new_empty(num_tokens, 5)
            inputs = list(logits)
        inputs.append(losses if grad_output is None else grad_output.float().contiguous())
        with _on_device_of(losses):
            kernel[(num_tokens,)](
                *inputs,
                losses,
                statistics,
                *(part.stride(0) for part in logits),
                width,
                **self.arguments,
                BACKWARD=grad_output is not None,
                BLOCK=BLOCK,
                num_warps=WARPS,
            )
        return restore_inf(losses), statistics

    def block_gradient(
        self, logits: Sequence[Tensor], start: int, width: int, statistics: Tensor, grad: Tensor
    ) -> None:
        from fixkit.fixes.loss.chunked import triton_kernels

        num_tokens, columns = logits[0].shape
        kernel, inputs, arguments = triton_kernels.kl_div_block_kernel, logits, self.arguments
        if isinstance(self._torch_op, CrossEntropyOp):
            kernel = triton_kernels.cross_entropy_block_kernel
            inputs = [logits[0], statistics if self._weights is None else self._weights[start:]]
            arguments = {key: arguments[key] for key in ("inner", "cap", "CAPPED", "WEIGHTED")}
            arguments["uniform"] = self._torch_op.smoothing / width
        with _on_device_of(statistics):
            kernel[(num_tokens, math.ceil(columns / GRADIENT_BLOCK))](
                *inputs,
                grad.float().contiguous(),
                statistics.contiguous(),
                *(part.stride(0) for part in logits),
                columns,
                **arguments,
                BLOCK=GRADIENT_BLOCK,
            )

    def label_gradient(
        self, positions: Positions, statistics: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        return self._torch_op.label_gradient(positions, statistics, grad)


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else contextlib.nullcontext()


def select_op(
    chunk_op: TorchOp, heads: Sequence[HeadSlice], notify: Notify | None = None
) -> FusedOp:
    """Return the Triton version of ``chunk_op`` where one works, and else ``chunk_op``."""
    device = heads[0].linear.device
    dtypes = tuple(head.linear.dtype for head in heads)
    if device.type not in KERNEL_DEVICES or not all(dtype in _DTYPES for dtype in dtypes):
        return chunk_op
    if importlib.util.find_spec("triton") is None:
        return chunk_op
    triton_op = TritonOp(chunk_op)
    constexprs = tuple(item for item in triton_op.arguments.items() if item[0].isupper())
    variant = (device, dtypes, heads[0].width, constexprs)
    if variant not in _failures:
        with without_autocast(device):
            failure = _failures[variant] = _self_check(chunk_op, device, dtypes, heads[0].width)
        if failure is not None:
            seen = f"The Triton kernel for the loss {failure} on {device}."
            topic = f"triton kernel on {device}: {failure}"
            finding = Finding("loss", "warning", seen, "The slower torch path runs.", "loss", topic)
            warnings.warn(f"fixkit: {finding.message}", RuntimeWarning, stacklevel=2)
            if notify is not None:
                notify(finding)
    return chunk_op if _failures[variant] else triton_op


def _self_check(
    chunk_op: TorchOp, device: torch.device, dtypes: Sequence[torch.dtype], width: int
) -> str | None:
    """Return how the kernel fails on a few tokens, if it does. Leaves the global RNG alone."""
    generator = torch.Generator().manual_seed(0)
    num_tokens = 4

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    logits = [(3 * noise(num_tokens, width)).to(dtype) for dtype in dtypes]
    if isinstance(chunk_op, CrossEntropyOp):
        labels = torch.tensor([0, width // 3, width // 2, width - 1], device=device)
        chunk_op = dataclasses.replace(chunk_op, labels=labels)
    grad_output, tokens = noise(num_tokens).float(), slice(0, num_tokens)

    def outcome(op: FusedOp) -> tuple[list[Tensor], list[Tensor]]:
        for_loss, by_tokens, by_blocks = ([_aligned_copy(t) for t in logits] for _ in range(3))
        loss, statistics = op.loss_and_statistics(for_loss, tokens, None)
        (same_loss,) = op(by_tokens, tokens, grad_output)
        op.block_gradient(by_blocks, 0, width, statistics, grad_output)
        at_labels = op.label_gradient(tokens, statistics, grad_output) or ()
        return [loss, same_loss], [by_tokens[0], by_blocks[0], *at_labels[1:]]

    expected_losses, expected_grads = outcome(chunk_op)
    try:
        losses, grads = outcome(TritonOp(chunk_op))
    except Exception as error:  # Triton fails in many ways: no compiler, an old card, a driver.
        return f"failed ({type(error).__name__}: {str(error).strip()[:120]})"
    if not torch.allclose(torch.stack(losses), torch.stack(expected_losses), rtol=1e-4, atol=1e-5):
        return "gave another loss than torch"
    for grad, expected in zip(grads, expected_grads, strict=True):
        error_norm = (grad.float() - expected.float()).norm()
        if not error_norm <= max(1e-4, torch.finfo(dtypes[0]).eps) * expected.float().norm():
            return "gave another gradient than torch"
    return None


def _aligned_copy(logits: Tensor) -> Tensor:
    """Lay logits out as the loop does, since Triton compiles a kernel for each alignment."""
    strides = row_stride(logits.shape[1], logits.device), 1
    return logits.new_empty_strided(logits.shape, strides).copy_(logits)


def _transform_arguments(transform: Transform, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}inner": float(transform.inner),
        f"{prefix}cap": 1.0 if transform.cap is None else float(transform.cap),
        f"{prefix.upper()}CAPPED": transform.cap is not None,
    }
