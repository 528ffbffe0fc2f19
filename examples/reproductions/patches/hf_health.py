"""transformers: stop on weights that are not finite, where Trainer now logs a loss of 0.0.

They are checked at the start, and after a loss that is not finite. Such a loss alone stops nothing:
a batch may have no labels, and a gradient scaler skips an overflow.

Left to fixkit: naming the cause, and runs that are finite but do not learn.
"""

from unittest import mock

from transformers import DefaultFlowCallback, Trainer

unpatched = Trainer.training_step


def check_weights(model):
    for name, parameter in model.named_parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if not values.is_meta and not values.isfinite().all():
            raise FloatingPointError(f"The weight {name} is not finite.")


def on_train_begin(self, args, state, control, model, **kwargs):
    check_weights(model)


def training_step(self, model, *args, **kwargs):
    loss = unpatched(self, model, *args, **kwargs)
    if self.args.logging_nan_inf_filter and not loss.isfinite().all():  # The filter syncs anyway.
        check_weights(model)
    return loss


PATCHES = [
    mock.patch.object(DefaultFlowCallback, "on_train_begin", on_train_begin),
    mock.patch.object(Trainer, "training_step", training_step),
]
