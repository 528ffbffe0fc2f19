"""What a check is, and how its tensors are compared with their reference."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from fixkit.report.report import Report

FP32_LIMIT = 1e-4
"""Two orders of summation in fp32 differ by up to about 1e-5 over a whole vocabulary."""

Tensors = Mapping[str, Tensor | None]

_BLOCK = 1 << 22


class Skipped(Exception):
    """A check cannot be made here. The text says why."""


@dataclass(frozen=True)
class Result:
    """The outcome of a check.

    Attributes:
        status: ``WRONG`` if it differs from its reference, and ``ERROR`` if it raised.
        error: The relative error of the tensor that is nearest to its limit, or furthest over it.
        limit: The largest error that this tensor may have.
        triton: For a loss, whether it launched fixkit's Triton kernels.
    """

    status: Literal["ok", "skipped", "WRONG", "ERROR"]
    note: str = ""
    error: float | None = None
    limit: float | None = None
    triton: bool | None = None

    @property
    def failed(self) -> bool:
        """Whether the command should exit with an error."""
        return self.status in ("WRONG", "ERROR")


@dataclass(frozen=True)
class Check:
    """One row of the table."""

    fix: str
    name: str
    run: Callable[[], Result]

    def outcome(self) -> Result:
        """Run the check. Whatever it raises becomes its result."""
        try:
            return self.run()
        except Skipped as reason:
            return Result("skipped", str(reason))
        except Exception as error:
            return Result("ERROR", describe_error(error))


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Skip the check if the block, which has no fixkit in it, fails: for lack of memory, say."""
    try:
        yield
    except Exception as error:
        raise Skipped(f"Plain torch gives no reference here. {describe_error(error)}") from None


def describe_error(error: Exception) -> str:
    """Return an error's type, text and place in one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {text}"


def relative_error(actual: Tensor | None, expected: Tensor | None) -> float:
    """Return ``|actual - expected| / |expected|``, or infinity where that is no finite number."""
    if actual is None or expected is None or actual.shape != expected.shape:
        return math.inf
    difference = norm = 0.0
    # In blocks: an fp32 copy of a real head's gradient takes 2 GiB.
    blocks = (tensor.detach().reshape(-1).split(_BLOCK) for tensor in (actual, expected))
    for ours, theirs in zip(*blocks, strict=True):
        difference += float((ours.float() - theirs.float()).square().sum())
        norm += float(theirs.float().square().sum())
    error = math.sqrt(difference / norm) if norm > 0 else math.inf
    return error if math.isfinite(error) else math.inf


def relative_errors(actual: Tensors, expected: Tensors) -> dict[str, float]:
    """Return the error of each expected tensor."""
    return {name: relative_error(actual.get(name), tensor) for name, tensor in expected.items()}


def judge(errors: Mapping[str, float], limits: Mapping[str, float]) -> Result:
    """Return the result of the tensor that does worst against its limit."""
    worst = max(errors, key=lambda name: errors[name] / limits[name])
    error, limit = errors[worst], limits[worst]
    if error <= limit:
        return Result("ok", "", error, limit)
    return Result("WRONG", f"Differs from the reference: {worst}.", error, limit)


def compare(actual: Tensors, expected: Tensors, limit: float = FP32_LIMIT) -> Result:
    """Hold every tensor to one limit."""
    return judge(relative_errors(actual, expected), dict.fromkeys(expected, limit))


def gradients(model: nn.Module) -> dict[str, Tensor | None]:
    """Return the gradient of each trainable parameter, and take it off the model."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            found[f"gradient of {name}"], parameter.grad = parameter.grad, None
    return found


def why_not_fixed(report: Report, fix: str) -> str:
    """Return what a fix reported if it did nothing, and else an empty string.

    A check of such a run has compared torch with torch.
    """
    findings = [finding for finding in report.findings if finding.fix == fix]
    if any(finding.status == "fixed" for finding in findings):
        return ""
    return " ".join(["fixkit did not act.", *(finding.seen for finding in findings)])


def dtype_name(dtype: torch.dtype) -> str:
    """Return ``fp32``, ``bf16`` or ``fp16``."""
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")
