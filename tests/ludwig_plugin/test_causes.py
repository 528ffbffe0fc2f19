"""An error outside the training steps gains its cause. On Python 3.10 its message shows it."""

import traceback

import pytest

from tests.ludwig_plugin import tiny


def test_a_layer_of_another_dtype_is_named(base):
    model, report = tiny.build(tiny.config(base("healthy")))
    tiny.train(model)
    model.model.model.model.layers[0].mlp.double()
    with pytest.raises(RuntimeError, match="dtype") as caught:
        tiny.responses(model)
    cause = "layers.0.mlp.gate_proj has float64 weights"
    assert cause in "".join(traceback.format_exception(caught.value))
    assert cause in tiny.messages(report, "warning")
