"""transformers: with fp16=True, keep the trainable weights in fp32, as the gradient scaler needs.

Frozen weights stay in fp16.

Left to fixkit: model_init, weights that are unfrozen later, fp16 buffers, and bf16's lost updates.
"""

import functools
from unittest import mock

import torch
from transformers import Trainer

unpatched = Trainer.__init__


@functools.wraps(unpatched)
def __init__(self, *args, **kwargs):
    unpatched(self, *args, **kwargs)
    if self.args.fp16 and self.train_dataset is not None and not self.is_deepspeed_enabled:
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # Ties and optimizers keep the parameter.


PATCHES = [mock.patch.object(Trainer, "__init__", __init__)]
