"""Lightning: under 16-mixed, keep the trainable weights in fp32, as the gradient scaler needs.

Frozen weights stay in fp16. This runs after configure_model, and before a checkpoint is read.

Left to fixkit: 16-true, FSDP, weights that are unfrozen later, fp16 buffers, bf16's lost updates.
"""

from unittest import mock

import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer import call

unpatched = call._call_configure_model


def _call_configure_model(trainer):
    unpatched(trainer)
    plugin = trainer.precision_plugin
    if trainer.state.fn == "fit" and isinstance(plugin, MixedPrecision) and plugin.scaler:
        for parameter in trainer.lightning_module.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # Ties and optimizers keep the parameter.


PATCHES = [mock.patch.object(call, "_call_configure_model", _call_configure_model)]
