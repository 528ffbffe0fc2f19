"""Chooses the Triton kernel for a row step, once it has agreed with torch on that device."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from fixkit.fixes.loss.chunked.cross_entropy import CrossEntropyStep
from fixkit.fixes.loss.chunked.divergence import Direction, DivergenceStep, unfloored
from fixkit.fixes.loss.chunked.linear import Head, Ids
from fixkit.fixes.loss.chunked.transform import Transform
from fixkit.fixes.loss.job import RowStep, without_autocast
from fixkit.report.finding import Finding, Notify

TorchStep = CrossEntropyStep | DivergenceStep

KERNEL_DEVICES = {"cuda"}
BLOCK, WARPS = 4096, 16
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_faults: dict[Hashable, str | None] = {}


class FusedStep(RowStep):
    """Runs a torch step's formula as one kernel launch a chunk."""

    takes_any_layout = False

    def __init__(self, step: TorchStep) -> None:
        self._step = step
        self._weights: Tensor | None = None
        self.arguments: dict[str, Any]
        if isinstance(step, CrossEntropyStep):
            if step.class_weights is not None:
                self._weights = step.class_weights.float().contiguous()
            self.arguments = {
                **_transform_arguments(step.transform),
                "smoothing": float(step.smoothing),
                "z_loss": float(step.z_loss),
                "mean_weight": 1.0 if self._weights is None else float(self._weights.mean()),
                "SMOOTHED": step.smoothing != 0,
                "WEIGHTED": self._weights is not None,
            }
        else:
            self.arguments = {
                **_transform_arguments(step.student),
                **_transform_arguments(step.teacher, "teacher_"),
                "beta": float(step.beta),
                "DIRECTION": get_args(Direction).index(step.direction),
            }

    def is_in_place(self, dtypes: Sequence[torch.dtype]) -> bool:
        return True

    def __call__(
        self, logits: Sequence[Tensor], ids: Ids, upstream: Tensor | None
    ) -> Sequence[Tensor]:
        from fixkit.fixes.loss.chunked import kernels

        rows, width = logits[0].shape
        losses = logits[0].new_empty(rows, dtype=torch.float32)
        # A pointer that a variant never reads still has to be one; ``losses`` stands in.
        if isinstance(self._step, CrossEntropyStep):
            kernel = kernels.cross_entropy_kernel
            weights = losses if self._weights is None else self._weights
            inputs = [logits[0], self._step.labels[ids].contiguous(), weights]
        else:
            kernel = kernels.divergence_kernel
            inputs = list(logits)
        inputs.append(losses if upstream is None else upstream.float().contiguous())
        with torch.cuda.device(losses.device) if losses.is_cuda else contextlib.nullcontext():
            kernel[(rows,)](
                *inputs,
                losses,
                width,
                **self.arguments,
                BACKWARD=upstream is not None,
                BLOCK=BLOCK,
                num_warps=WARPS,
            )
        return (unfloored(losses),)


def fastest(step: TorchStep, heads: Sequence[Head], notify: Notify | None = None) -> RowStep:
    """Return the fused form of ``step`` where there is one that works, and else ``step``."""
    device = heads[0].linear.device
    dtypes = tuple(head.linear.dtype for head in heads)
    if device.type not in KERNEL_DEVICES or not all(dtype in _DTYPES for dtype in dtypes):
        return step
    if importlib.util.find_spec("triton") is None:
        return step
    fused = FusedStep(step)
    switches = tuple(item for item in fused.arguments.items() if item[0].isupper())
    variant = (device, dtypes, heads[0].width, switches)
    if variant not in _faults:
        with without_autocast(device):
            fault = _faults[variant] = _find_fault(step, device, dtypes, heads[0].width)
        if fault is not None:
            seen = f"The Triton kernel for the loss {fault} on {device}."
            finding = Finding("loss", "warning", seen, "The slower torch path runs.", "loss")
            warnings.warn(f"fixkit: {finding.message}", RuntimeWarning, stacklevel=2)
            if notify is not None:
                notify(finding)
    return step if _faults[variant] else fused


def _find_fault(
    step: TorchStep, device: torch.device, dtypes: Sequence[torch.dtype], width: int
) -> str | None:
    """Compare a few rows, at the real width, with the torch path. Leaves the global RNG alone."""
    generator = torch.Generator().manual_seed(0)
    rows = 4

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    logits = [(3 * noise(rows, width)).to(dtype) for dtype in dtypes]
    if isinstance(step, CrossEntropyStep):
        labels = torch.tensor([0, width // 3, width // 2, width - 1], device=device)
        step = dataclasses.replace(step, labels=labels)
    for upstream in (None, noise(rows).float()):
        ours, theirs = [t.clone() for t in logits], [t.clone() for t in logits]
        (expected,) = step(theirs, slice(0, rows), upstream)
        try:
            (loss,) = FusedStep(step)(ours, slice(0, rows), upstream)
        except Exception as error:  # Triton fails in many ways: no compiler, an old card, a driver.
            return f"failed ({type(error).__name__}: {str(error).strip()[:120]})"
        if not torch.allclose(loss, expected, rtol=1e-4, atol=1e-5):
            return "gave another loss than torch"
        if upstream is not None:
            error_norm = (ours[0].float() - theirs[0].float()).norm()
            if not error_norm <= max(1e-4, torch.finfo(dtypes[0]).eps) * theirs[0].float().norm():
                return "gave another gradient than torch"
    return None


def _transform_arguments(transform: Transform, prefix: str = "") -> dict[str, Any]:
    return {
        f"{prefix}inner": float(transform.inner),
        f"{prefix}cap": 1.0 if transform.cap is None else float(transform.cap),
        f"{prefix.upper()}CAPPED": transform.cap is not None,
    }
