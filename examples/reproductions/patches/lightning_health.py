"""Lightning: stop on weights that are not finite.

They are checked at the start, and after a loss that is not finite, which costs a host sync a step.
Such a loss alone stops nothing: a batch may have no labels, and a scaler skips an overflow.

Left to fixkit: manual optimisation, naming the cause, and runs that are finite but do not learn.
"""

from unittest import mock

from lightning.pytorch.loops.optimization import _AutomaticOptimization
from lightning.pytorch.strategies import Strategy

unpatched_start, unpatched_run = Strategy.on_train_start, _AutomaticOptimization.run


def check_weights(model):
    for name, parameter in model.named_parameters():
        values = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        if not values.is_meta and not values.isfinite().all():
            raise FloatingPointError(f"The weight {name} is not finite.")


def on_train_start(self):
    unpatched_start(self)
    check_weights(self.lightning_module)


def run(self, *args, **kwargs):
    outputs = unpatched_run(self, *args, **kwargs)
    if "loss" in outputs and not outputs["loss"].isfinite().all():
        check_weights(self.trainer.lightning_module)
    return outputs


PATCHES = [
    mock.patch.object(Strategy, "on_train_start", on_train_start),
    mock.patch.object(_AutomaticOptimization, "run", run),
]
