"""Lets Ludwig read its own checkpoints of a quantised model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn


def orphaned_scales(model: nn.Module, saved: Mapping[str, Any]) -> set[str]:
    """Return the keys that describe a quantised weight which ``saved`` does not hold.

    Ludwig leaves frozen weights out of a checkpoint, but not their scales, and bitsandbytes cannot
    take those back alone. The model's own are the same.
    """
    layers = {
        name
        for name, module in model.named_modules()
        if (weight := module._parameters.get("weight")) is not None
        and (hasattr(weight, "quant_state") or hasattr(weight, "SCB"))
        and f"{name}.weight" not in saved
    }
    return {key for key in saved if _layer_of_scale(key) in layers}


def _layer_of_scale(key: str) -> str | None:
    if key.endswith((".SCB", ".weight_format")):
        return key.rpartition(".")[0]
    return key.rpartition(".weight.")[0] or None
