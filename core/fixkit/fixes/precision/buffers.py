"""Finds the 16-bit buffers that follow upcast parameters into fp32, and their exact values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from fixkit.fixes.precision.policy import NARROW, is_quantised
from fixkit.fixes.precision.rebuild import Rebuilder


@dataclass
class BufferPlan:
    """New values for buffers.

    Attributes:
        values: The module, the buffer's name and its fp32 value.
        rebuilt: The names of buffers that get back digits that rounding had lost.
        rounded: The names of computed buffers whose lost digits could not be found.
    """

    values: list[tuple[nn.Module, str, torch.Tensor]] = field(default_factory=list)
    rebuilt: list[str] = field(default_factory=list)
    rounded: list[str] = field(default_factory=list)

    def apply(self) -> int:
        """Store the values, keeping shared buffers shared. Return the bytes added."""
        cost = 0
        for module, name, value in self.values:
            buffer = module.get_buffer(name)
            if buffer.dtype in NARROW:
                cost += 2 * buffer.numel()
                buffer.data = value
        return cost


def plan_buffers(
    model: nn.Module, upcast: Sequence[nn.Parameter], dtypes: Sequence[torch.dtype], *, exact: bool
) -> BufferPlan:
    """Plan the buffers of a model whose ``upcast`` parameters just went from ``dtypes`` to fp32."""
    changed = {id(parameter) for parameter in upcast}
    whole = not is_mixed(model)
    plan, rebuilder = BufferPlan(), Rebuilder(model)
    for module in dict.fromkeys(_trained_modules(model, changed)):
        half = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if buffer.dtype in dtypes
        }
        if not half or is_quantised(module):
            continue
        computed = {
            name: buffer
            for name, buffer in half.items()
            if exact and name in module._non_persistent_buffers_set and _may_be_rounded(buffer)
        }
        found = rebuilder.exact_values(module, computed) if computed else {}
        follows = whole or any(id(p) in changed for p in module.parameters(recurse=False))
        for name, buffer in half.items():
            if name in found or follows:
                plan.values.append((module, name, found.get(name, buffer).float()))
            if name in computed:
                names = plan.rebuilt if name in found else plan.rounded
                if name not in names:
                    names.append(name)
    return plan


def is_mixed(model: nn.Module) -> bool:
    """Whether any weight of the model is still 16-bit or quantised."""
    return any(p.dtype in NARROW for p in model.parameters()) or any(
        is_quantised(module) for module in model.modules()
    )


def _trained_modules(module: nn.Module, changed: set[int]) -> Iterator[nn.Module]:
    """Yield the modules outside wholly frozen parts, such as a teacher that is a child module."""
    held = [id(parameter) for parameter in module.parameters()]
    if not held or not changed.isdisjoint(held):
        yield module
        for child in module.children():
            yield from _trained_modules(child, changed)


def _may_be_rounded(buffer: torch.Tensor) -> bool:
    """False for masks, counters and the like, which fp16 holds exactly."""
    return not buffer.is_meta and not torch.equal(buffer, buffer.round())
