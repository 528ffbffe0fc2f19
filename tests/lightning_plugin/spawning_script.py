"""Starts workers in each of Lightning's ways, and saves what the parent has afterwards."""

import sys

import lightning as L
import torch
from torch.utils.data import DataLoader

import fixkit
from fixkit_lightning import FixKit
from tests.lightning_plugin.bigram import Bigram, ragged_rows

FILL = {"input_ids": 0, "labels": -100}
CONFIG = {"loss": {"chunk_tokens": 8}, "init": {"weights": "base.pt"}}


class Module(L.LightningModule):
    def __init__(self, device):
        super().__init__()
        with torch.device(device):
            self.model = Bigram(seed=1).half()

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("bias", self.model.head.bias.sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4, weight_decay=0)


def loader():
    sampler = torch.utils.data.DistributedSampler(ragged_rows(), shuffle=False)
    return DataLoader(ragged_rows(), 2, sampler=sampler)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


def trainer(strategy, *callbacks):
    return L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        limit_val_batches=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=list(callbacks),
    )


def loop(fabric):
    model = Bigram(seed=1)
    wrapped, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.0))
    for batch in fabric.setup_dataloaders(loader()):
        fabric.backward(wrapped(**batch).loss)
        optimizer.step()
    return model.head.bias.tolist()


def statuses(report):
    return [(finding.fix, finding.status) for finding in report.findings]


def main():
    results = {}
    torch.save(Bigram().half().state_dict(), "base.pt")
    for strategy in ("ddp_fork", "ddp_spawn"):
        module, callback = Module("meta"), FixKit(**CONFIG)
        trainer(strategy, callback).fit(module, Data())
        [logged] = trainer(strategy, FixKit(**CONFIG)).validate(module, Data(), verbose=False)
        results[strategy] = module.model.state_dict(), statuses(callback.report), logged["bias"]

    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp_spawn")
    report = fixkit.apply(fabric, {**CONFIG, "collate": {"fill": FILL}})
    results["fabric"] = fabric.launch(loop), statuses(report)
    torch.save(results, sys.argv[1])


if __name__ == "__main__":
    main()
