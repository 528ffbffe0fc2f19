"""A copy of a model whose tensors are fake: they have shapes and dtypes, and no memory."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn


def fake_copy(model: nn.Module, trainable: torch.dtype | None = None) -> nn.Module:
    """Return the modules of ``model`` anew, without hooks. Call it in a ``FakeTensorMode``.

    The model may be on any device, and is not changed. ``trainable`` is a dtype to give the
    parameters that take a gradient.
    """
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor | nn.Module):
            return value
        if id(value) not in copies:
            if isinstance(value, Tensor):
                copies[id(value)] = _fake(value, trainable)
            else:
                copies[id(value)] = object.__new__(type(value))
                fill(copies[id(value)], value)
        return copies[id(value)]

    def fill(new: nn.Module, old: nn.Module) -> None:
        for name, value in vars(old).items():
            if name in ("_parameters", "_buffers", "_modules"):
                vars(new)[name] = {key: copy(item) for key, item in value.items()}
            elif "hooks" in name and isinstance(value, dict):
                vars(new)[name] = OrderedDict()
            elif name not in ("forward", "_compiled_call_impl"):  # These would run the original.
                vars(new)[name] = copy(value)

    result: nn.Module = copy(model)
    return result


def _fake(tensor: Tensor, trainable: torch.dtype | None) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    dtype = trainable if trainable and tensor.requires_grad else tensor.dtype
    return nn.Parameter(torch.empty(tensor.shape, dtype=dtype, device="cpu"), tensor.requires_grad)
