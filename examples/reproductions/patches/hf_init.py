"""transformers: make load_state_dict work on a model that was built on the meta device.

A tensor that the state dict lacks stays on the meta device, where Trainer refuses it.

Left to fixkit: other models, loading shard by shard, and what to_empty or assign=True breaks.
"""

from unittest import mock

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel


def load_state_dict(self, state_dict, strict=True, assign=False):
    tensors = self.state_dict(keep_vars=True)
    named = [tensors[name] for name, v in state_dict.items() if name in tensors and not v.is_meta]
    if not assign and any(tensor.is_meta for tensor in named):
        rebuild_buffers(self)
        for tensor in named:
            if tensor.is_meta:  # Tied weights are met twice. A swap keeps ties and optimizers.
                empty = torch.empty_like(tensor, device="cpu")
                if isinstance(tensor, torch.nn.Parameter):
                    empty = torch.nn.Parameter(empty, tensor.requires_grad)
                vars(empty).update(vars(tensor))
                torch.utils.swap_tensors(tensor, empty)
    return super(PreTrainedModel, self).load_state_dict(state_dict, strict, assign)


def rebuild_buffers(model):
    """Buffers such as the rotary frequencies are in no state dict. The constructor makes them."""
    saved = model.state_dict()
    with torch.device("cpu"), init_empty_weights(include_buffers=False):
        replica = type(model)(model.config)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta and name not in saved:
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, replica.get_buffer(name))


PATCHES = [mock.patch.object(PreTrainedModel, "load_state_dict", load_state_dict)]
