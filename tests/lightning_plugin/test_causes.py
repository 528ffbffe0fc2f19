"""An error gains its cause, in a training step or outside one."""

import lightning as L
import pytest
from torch.utils.data import DataLoader

from fixkit.testing import Job, samples
from fixkit_lightning import FixKit
from tests.lightning_plugin.driver import QUIET, Module


@pytest.mark.parametrize("call", ["fit", "validate"])
def test_a_layer_of_another_dtype_is_named(call):
    class Validated(Module):
        validation_step = Module.training_step

    module, fixkit = Validated(Job()), FixKit(report=False)
    module.model.model.layers[0].mlp.double()
    loader = DataLoader(samples.rows(), 4, collate_fn=samples.stack)
    with pytest.raises(RuntimeError, match="dtype") as caught:
        getattr(L.Trainer(max_steps=1, callbacks=[fixkit], **QUIET), call)(module, loader)
    [note] = caught.value.__notes__
    assert "layers.0.mlp.gate_proj has float64 weights" in note
    assert note.removeprefix("fixkit: ") in [f.message for f in fixkit.report.findings]
