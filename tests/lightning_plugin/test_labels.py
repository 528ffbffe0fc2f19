"""The label checks follow a LightningModule's step into the model."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import fixkit
from fixkit.testing import samples
from tests.lightning_plugin.driver import QUIET


class Tuner(L.LightningModule):
    def __init__(self, compiled):
        super().__init__()
        self.graphs = []
        self.model = samples.llama()
        if compiled:
            self.model = torch.compile(self.model, backend=self.counting)

    def counting(self, graph, _):
        self.graphs.append(self.global_step)
        return graph

    def training_step(self, batch, _):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def warnings_for(change, module=None):
    trainer = L.Trainer(max_epochs=1, **QUIET)
    report = fixkit.apply(trainer, {"report": False, "loss": False})
    rows = [change(row["input_ids"]) for row in samples.rows(12)]
    trainer.fit(module or Tuner(False), DataLoader(rows, 2, collate_fn=samples.stack))
    return {f.topic for f in report.findings if (f.fix, f.status) == ("collate", "warning")}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda ids: {"input_ids": ids, "labels": ids}, set()),
        (lambda ids: {"input_ids": ids[:-1], "labels": ids[1:]}, {"labels shifted twice"}),
        (lambda ids: {"input_ids": ids}, {"missing labels"}),  # Lightning skips every step.
    ],
)
def test_the_labels_that_the_step_passes_on_are_checked(change, expected):
    assert warnings_for(change) == expected


def test_a_compiled_model_is_compiled_once():
    module = Tuner(True)
    assert warnings_for(lambda ids: {"input_ids": ids, "labels": ids}, module) == set()
    assert set(module.graphs) == {0}
