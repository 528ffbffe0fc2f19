"""Composer: stop on weights that are not finite, with no callback to add.

They are checked at the start, and after a loss that is not finite. Such a loss alone stops nothing:
a batch may have no labels, and a gradient scaler skips an overflow.

Left to fixkit: naming the cause, and runs that are finite but do not learn.
"""

import functools
from unittest import mock

from composer import Trainer

unpatched_fit, unpatched_batch = Trainer.fit, Trainer._train_batch


def check_weights(model):
    for name, parameter in model.named_parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if not values.is_meta and not values.isfinite().all():
            raise FloatingPointError(f"The weight {name} is not finite.")


@functools.wraps(unpatched_fit)
def fit(self, *args, **kwargs):
    check_weights(self.state.model)
    return unpatched_fit(self, *args, **kwargs)


def _train_batch(self, *args, **kwargs):
    losses = unpatched_batch(self, *args, **kwargs)
    if not losses["loss/train/total"].isfinite().all():  # The loop reads it next anyway.
        check_weights(self.state.model)
    return losses


PATCHES = [mock.patch.multiple(Trainer, fit=fit, _train_batch=_train_batch)]
