"""Composer: under amp_fp16, keep the trainable weights in fp32, as the gradient scaler needs.

Frozen weights stay in fp16. This runs before FSDP, and before a checkpoint is read.

Left to fixkit: fit(precision=...), a trainer that only evaluates, and bf16's lost updates.
"""

import functools
from unittest import mock

import torch
from composer import State
from composer.core import Precision

unpatched = State.__init__


@functools.wraps(unpatched)
def __init__(self, *args, **kwargs):
    unpatched(self, *args, **kwargs)
    if self.precision == Precision.AMP_FP16:
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter.dtype == torch.float16:
                parameter.data = parameter.data.float()  # Ties and optimizers keep the parameter.


PATCHES = [mock.patch.object(State, "__init__", __init__)]
