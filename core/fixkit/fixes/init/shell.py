"""A weightless copy of a module tree, on which the model's own methods can run harmlessly."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from fixkit.common import meta_replica
from fixkit.fixes.init import shards
from fixkit.fixes.init.slots import Slot


def shell(module: nn.Module, flat: Sequence[Slot] = ()) -> nn.Module:
    """Return a copy of the module tree in which every tensor is a new one on the meta device.

    It has no wrappers, and the parameters that FSDP1 made ``flat`` have their shapes again.
    """
    module = shards.unwrapped(module)
    hollow = object.__new__(meta_replica.own_class(module))
    own = vars(hollow)
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            own[name] = meta_replica.meta_like(value)
        elif name not in ("_is_hf_initialized", "to_empty"):
            own[name] = copy.copy(value) if isinstance(value, dict | set | list) else value
    for table in (own["_parameters"], own["_buffers"]):
        table.update(
            {name: meta_replica.meta_like(t) for name, t in table.items() if t is not None}
        )
    own["_parameters"].pop(shards.FLAT_PARAMETER, None)
    for slot in (slot for slot in flat if slot.module is module):
        own.pop(slot.attr, None)
        blank = torch.empty(slot.shape, dtype=slot.tensor.dtype, device="meta")
        own["_parameters"][slot.attr] = nn.Parameter(blank)
    hollow._modules.update({n: shell(m, flat) for n, m in module._modules.items() if m is not None})
    return hollow
