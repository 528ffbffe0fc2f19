"""An error gains its cause, in training or in evaluation."""

import pytest

from fixkit.testing import samples
from tests.composer_plugin.driver import loader, trainer_for, wrap


@pytest.mark.parametrize("call", ["fit", "eval"])
def test_a_layer_of_another_dtype_is_named(call):
    model = samples.llama()
    model.model.layers[0].mlp.double()
    data = {"train_dataloader": loader(), "eval_dataloader": loader(), "max_duration": "1ba"}
    trainer = trainer_for(wrap(model), {"report": False}, **data)
    with pytest.raises(RuntimeError, match="dtype") as caught:
        getattr(trainer, call)()
    [note] = caught.value.__notes__
    assert "layers.0.mlp.gate_proj has float64 weights" in note
