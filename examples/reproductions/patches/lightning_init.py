"""Lightning: make a LightningModule's load_state_dict work on the meta device, and keep the result.

The weights go to the CPU, and configure_model shards them from there.

Left to fixkit: a load into an inner module or into shards, and buffers that are in no state dict
and that no reset_parameters sets, such as rotary frequencies.
"""

from unittest import mock

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import model_parallel

unpatched = model_parallel._materialize_distributed_module


def load_state_dict(self, state_dict, strict=True, assign=False):
    is_meta = not assign and any(parameter.is_meta for parameter in self.parameters())
    for name, tensor in self.state_dict(keep_vars=True).items() if is_meta else ():
        if name in state_dict and tensor.is_meta and not state_dict[name].is_meta:
            empty = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, torch.nn.Parameter):
                empty = torch.nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update(vars(tensor))
            torch.utils.swap_tensors(tensor, empty)  # It keeps ties and optimizers.
    return super(LightningModule, self).load_state_dict(state_dict, strict, assign)


def materialize(module, device):
    """One tensor on the meta device makes Lightning initialise all. Put the others' values back."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])
    loaded = {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
    unpatched(module, device)
    if len(loaded) < len(tensors):
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if name in loaded:
                tensor.detach().copy_(loaded[name])


PATCHES = [
    mock.patch.object(LightningModule, "load_state_dict", load_state_dict),
    mock.patch.object(model_parallel, "_materialize_distributed_module", materialize),
]
