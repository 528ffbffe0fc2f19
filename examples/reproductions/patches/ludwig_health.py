"""Ludwig: stop on weights that are not finite, without waiting for a checkpoint.

They are checked at the start, and after a loss that is not finite. Such a loss alone stops nothing:
a batch may have no labels, and a gradient scaler skips an overflow.

Left to fixkit: naming the cause, and runs that are finite but do not learn.
"""

import functools
from unittest import mock

from ludwig.trainers.trainer import Trainer

unpatched_train, unpatched_step = Trainer.train, Trainer.train_step


def check_weights(model):
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise FloatingPointError(f"The weight {name} is not finite.")


@functools.wraps(unpatched_train)
def train(self, *args, **kwargs):
    check_weights(self.model)
    return unpatched_train(self, *args, **kwargs)


def train_step(self, *args, **kwargs):
    loss, *rest = unpatched_step(self, *args, **kwargs)
    if not loss.isfinite().all():  # The loop reads it next anyway.
        check_weights(self.model)
    return loss, *rest


PATCHES = [mock.patch.multiple(Trainer, train=train, train_step=train_step)]
