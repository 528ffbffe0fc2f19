"""FSDP flattens the parameters of a unit together, so they must all have one dtype.

Which modules become units is not known before the wrapping, so the whole model counts as one.
"""

import dataclasses

import torch
from torch import nn

from fixkit.fixes.precision.mixed_dtype import dtype_name, is_quantized_layer
from fixkit.fixes.precision.selection import Selection
from fixkit.fixes.precision.upcast import skipped
from fixkit.report.finding import Finding

MIXED_DTYPES_TOPIC = "dtypes of a unit"
"""The topic of the note that FSDP may refuse the model."""


def include_frozen(model: nn.Module, selection: Selection) -> Selection | None:
    """Add the frozen parameters to ``selection``, so that the whole model ends up in fp32.

    Returns None where that cannot be done, or would more than double the cost of the upcast.
    """
    selected = {id(parameter) for parameter in selection.parameters}
    rest = [p for p in model.parameters() if id(p) not in selected and p.dtype != torch.float32]
    if any(parameter.dtype not in selection.dtypes for parameter in rest):
        return None
    if any(map(is_quantized_layer, model.modules())):
        return None
    if sum(p.numel() for p in rest) > sum(p.numel() for p in selection.parameters):
        return None
    return dataclasses.replace(selection, frozen=rest)


def skipped_for_uniform_dtype(selection: Selection) -> Finding:
    """Return the warning that the upcast would leave the model with two dtypes."""
    reason = "FSDP needs one dtype in each unit, and the rest of the model cannot be upcast."
    return skipped(selection, reason, "Load the model in fp32 and use FSDP's mixed precision.")


def check_dtypes(model: nn.Module) -> list[Finding]:
    """Explain the error that FSDP may raise. It is no warning: FSDP accepts most such models."""
    first: dict[torch.dtype, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            first.setdefault(parameter.dtype, name)
    if len(first) < 2:
        return []
    examples = " and ".join(f"{name} is {dtype_name(dtype)}" for dtype, name in first.items())
    seen = f"FSDP1, and FSDP2 on older torch, need one dtype in each unit, but {examples}."
    done = (
        "If FSDP asks for a uniform dtype, load the model in one dtype (for PEFT adapters, pass "
        "autocast_adapter_dtype=False), or give the layers of each dtype units of their own."
    )
    return [Finding("precision", "not_needed", seen, done, "precision", MIXED_DTYPES_TOPIC)]
