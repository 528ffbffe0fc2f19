"""Composer: make a ComposerModel's load_state_dict work on the meta device.

The weights go to the CPU, and FSDP shards them from there. Load on every rank, or on rank 0 alone.

Left to fixkit: a load into an inner module, loading shard by shard, and stopping a run whose
param_init_fn leaves memory uninitialised.
"""

from unittest import mock

import torch
from accelerate import init_empty_weights
from composer.models import ComposerModel, HuggingFaceModel


def load_state_dict(self, state_dict, strict=True, assign=False):
    tensors = self.state_dict(keep_vars=True) if any(p.is_meta for p in self.parameters()) else {}
    named = [tensors[name] for name, v in state_dict.items() if name in tensors and not v.is_meta]
    if named and not assign and isinstance(self, HuggingFaceModel):
        rebuild_buffers(self.model.get_base_model() if self.using_peft else self.model)
    for tensor in () if assign else named:
        if tensor.is_meta:  # Tied weights are met twice. A swap keeps ties and optimizers.
            empty = torch.empty_like(tensor, device="cpu")
            if isinstance(tensor, torch.nn.Parameter):
                empty = torch.nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update(vars(tensor))
            torch.utils.swap_tensors(tensor, empty)
    return super(ComposerModel, self).load_state_dict(state_dict, strict, assign)


def rebuild_buffers(model):
    """Buffers such as the rotary frequencies are in no state dict. The constructor makes them."""
    saved = model.state_dict()
    with torch.device("cpu"), init_empty_weights(include_buffers=False):
        replica = type(model)(model.config)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta and name not in saved:
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, replica.get_buffer(name))


PATCHES = [mock.patch.object(ComposerModel, "load_state_dict", load_state_dict)]
