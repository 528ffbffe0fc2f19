"""Recomputes the buffers that a module's constructor makes."""

import copy
import inspect
from collections.abc import Mapping

import torch
from torch import nn


def exact_values(module: nn.Module, rounded: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return fp32 values for as many of these fp16 buffers of ``module`` as can be recomputed.

    The values come from a second instance of the module's class. One is accepted only if rounding
    it gives the present buffer bit for bit, so a wrong guess at the arguments changes nothing.
    """
    twin = _twin(module)
    found = {}
    for name, buffer in rounded.items():
        value = None if twin is None else twin._buffers.get(name)
        if value is not None and value.dtype == torch.float32 and not value.is_meta:
            value = value.detach().to(buffer.device)
            if torch.equal(value.to(buffer.dtype), buffer):
                found[name] = value
    return found


def _twin(module: nn.Module) -> nn.Module | None:
    """Call the module's class again, with each argument read from the attribute of its name."""
    if next(module.parameters(), None) is not None:
        return None  # A twin would allocate them all again.
    kind = type(module)
    default = torch.get_default_dtype()
    try:
        arguments = {
            name: copy.deepcopy(vars(module)[name])
            for name in inspect.signature(kind.__init__).parameters
            if name in vars(module)
        }
        torch.set_default_dtype(torch.float32)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            return kind(**arguments)
    except Exception:  # Any constructor may refuse a guess. The caller reports the buffer.
        return None
    finally:
        torch.set_default_dtype(default)
