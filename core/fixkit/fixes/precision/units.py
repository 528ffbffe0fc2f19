"""FSDP flattens the parameters of a unit together, so they must all have one dtype.

Which modules become units is not known before the wrapping, so the whole model counts as one.
"""

import dataclasses

import torch
from torch import nn

from fixkit.fixes.precision import policy
from fixkit.report.finding import Finding

MIXED = "dtypes of a unit"
"""The topic of the warning that FSDP may refuse the model."""


def with_frozen(model: nn.Module, choice: policy.Choice) -> policy.Choice | None:
    """Add to ``choice`` what else must be fp32 for the model to have one dtype.

    Returns None where that cannot be done, or would more than double the cost of the upcast.
    """
    chosen = {id(parameter) for parameter in choice.parameters}
    rest = [p for p in model.parameters() if id(p) not in chosen and p.dtype != torch.float32]
    if any(parameter.dtype not in choice.dtypes for parameter in rest):
        return None
    if any(policy.is_quantised(module) for module in model.modules()):
        return None
    if sum(p.numel() for p in rest) > sum(p.numel() for p in choice.parameters):
        return None
    return dataclasses.replace(choice, frozen=rest)


def left_in_one_dtype(choice: policy.Choice) -> Finding:
    reason = "FSDP needs one dtype in each unit, and the rest of the model cannot follow them."
    return policy.left(choice, reason, "Load the model in fp32 and use FSDP's mixed precision.")


def explain_mix(model: nn.Module) -> list[Finding]:
    """Warn if the model has parameters of more than one floating-point dtype."""
    first: dict[torch.dtype, str] = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            first.setdefault(parameter.dtype, name)
    if len(first) < 2:
        return []
    examples = " and ".join(f"{name} is {policy.short(dtype)}" for dtype, name in first.items())
    seen = f"FSDP1, and FSDP2 on older torch, need one dtype in each unit, but {examples}."
    done = (
        "If FSDP asks for a uniform dtype, load the model in one dtype (for PEFT adapters, pass "
        "autocast_adapter_dtype=False), or give the layers of each dtype units of their own."
    )
    return [Finding("precision", "warning", seen, done, "precision", MIXED)]
