"""A script that knows nothing of fixkit. It prints the weights that it has trained, as JSON."""

import json
import sys

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.lightning_plugin.bigram import Bigram, ragged_rows


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Bigram()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def with_a_trainer():
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    trainer.fit(module := Module(), DataLoader(ragged_rows(), 4))
    return module.model


def padded(rows):
    """fixkit cannot run samples apart in a loop of the script's own."""
    fills = {"input_ids": 0, "labels": -100}
    return {k: pad_sequence([row[k] for row in rows], True, fill) for k, fill in fills.items()}


def with_fabric():
    fabric, model = Fabric(accelerator="cpu"), Bigram()
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.5))
    for batch in fabric.setup_dataloaders(DataLoader(ragged_rows(), 4, collate_fn=padded)):
        fabric.backward(wrapped(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


if __name__ == "__main__":
    results = {}
    for train in (with_a_trainer, with_fabric):
        try:
            results[train.__name__] = train().head.bias.tolist()
        except RuntimeError as error:
            results[train.__name__] = str(error)
    results["loaded"] = [name for name in sys.modules if name.startswith("fixkit")]
    print(json.dumps(results))
