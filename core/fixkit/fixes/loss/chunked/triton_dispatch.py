"""Chooses the Triton kernel for a chunk op, once it has agreed with torch on that device."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyOp
from fixkit.fixes.loss.chunked.kl_div import Direction, KLDivOp, restore_inf
from fixkit.fixes.loss.chunked.linear import HeadSlice, Positions
from fixkit.fixes.loss.chunked.loop import ChunkOp
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.torch_utils import without_autocast
from fixkit.report.finding import Finding, Notify

TorchOp = CrossEntropyOp | KLDivOp

KERNEL_DEVICES = {"cuda"}
BLOCK, WARPS = 4096, 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_failures: dict[Hashable, str | None] = {}


class TritonOp(ChunkOp):
    """Computes what a torch op does, in one kernel launch a chunk."""

    accepts_strided = False

    def __init__(self, chunk_op: TorchOp) -> None:
        self._torch_op = chunk_op
        self._weights: Tensor | None = None
        self.arguments: dict[str, Any]
        if isinstance(chunk_op, CrossEntropyOp):
            if chunk_op.class_weights is not None:
                self._weights = chunk_op.class_weights.float().contiguous()
            self.arguments = {
                **_transform_arguments(chunk_op.transform),
                "smoothing": float(chunk_op.smoothing),
                "z_loss": float(chunk_op.z_loss),
                "mean_weight": 1.0 if self._weights is None else float(self._weights.mean()),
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

    def __call__(
        self, logits: Sequence[Tensor], positions: Positions, grad_output: Tensor | None
    ) -> Sequence[Tensor]:
        from fixkit.fixes.loss.chunked import triton_kernels

        num_tokens, width = logits[0].shape
        losses = logits[0].new_empty(num_tokens, dtype=torch.float32)
        # A pointer that a variant never reads still has to be one; ``losses`` stands in.
        if isinstance(self._torch_op, CrossEntropyOp):
            kernel = triton_kernels.cross_entropy_kernel
            weights = losses if self._weights is None else self._weights
            inputs = [logits[0], self._torch_op.labels[positions].contiguous(), weights]
        else:
            kernel = triton_kernels.kl_div_kernel
            inputs = list(logits)
        inputs.append(losses if grad_output is None else grad_output.float().contiguous())
        with torch.cuda.device(losses.device) if losses.is_cuda else contextlib.nullcontext():
            kernel[(num_tokens,)](
                *inputs,
                losses,
                width,
                **self.arguments,
                BACKWARD=grad_output is not None,
                BLOCK=BLOCK,
                num_warps=WARPS,
            )
        return (restore_inf(losses),)


def select_op(
    chunk_op: TorchOp, heads: Sequence[HeadSlice], notify: Notify | None = None
) -> ChunkOp:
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
    for grad_output in (None, noise(num_tokens).float()):
        by_triton, by_torch = [t.clone() for t in logits], [t.clone() for t in logits]
        (expected,) = chunk_op(by_torch, slice(0, num_tokens), grad_output)
        try:
            (loss,) = TritonOp(chunk_op)(by_triton, slice(0, num_tokens), grad_output)
        except Exception as error:  # Triton fails in many ways: no compiler, an old card, a driver.
            return f"failed ({type(error).__name__}: {str(error).strip()[:120]})"
        if not torch.allclose(loss, expected, rtol=1e-4, atol=1e-5):
            return "gave another loss than torch"
        if grad_output is not None:
            error_norm = (by_triton[0].float() - by_torch[0].float()).norm()
            if not error_norm <= max(1e-4, torch.finfo(dtypes[0]).eps) * by_torch[0].float().norm():
                return "gave another gradient than torch"
    return None


def _transform_arguments(transform: Transform, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}inner": float(transform.inner),
        f"{prefix}cap": 1.0 if transform.cap is None else float(transform.cap),
        f"{prefix.upper()}CAPPED": transform.cap is not None,
    }
