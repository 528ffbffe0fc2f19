"""Models that are not from transformers, and so declare no head, under Lightning's Trainer."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.demos import LightningTransformer, Transformer
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import fixkit

VOCAB, LENGTH, HIDDEN = 50, 12, 16


class Demo(LightningTransformer):
    """Lightning's own example, made small, without its download."""

    def __init__(self):
        super().__init__(VOCAB)
        self.model = Transformer(VOCAB, HIDDEN, nhid=HIDDEN, nlayers=1)

    def prepare_data(self):
        pass


class SmallGPT(lightning.LightningModule):
    """In nanoGPT's manner: a tied head on a padded vocabulary, and -1 for a label to ignore."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(64, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        self.head = nn.Linear(HIDDEN, 64, bias=False)
        self.tokens.weight = self.head.weight
        self.block = nn.TransformerEncoderLayer(HIDDEN, 2, 4 * HIDDEN, batch_first=True)

    def training_step(self, batch):
        ids, labels = batch
        hidden = self.tokens(ids) + self.positions(torch.arange(LENGTH))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        logits = self.project(self.block(hidden, mask))
        labels = labels.masked_fill(labels < 5, -1)
        return F.cross_entropy(logits.view(-1, 64), labels.view(-1), ignore_index=-1)

    def project(self, hidden):
        return self.head(hidden)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class HeadlessGPT(SmallGPT):
    def __init__(self):
        super().__init__()
        del self.head

    def project(self, hidden):
        return hidden @ self.tokens.weight.T


class Gradients(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.seen.append([parameter.grad.clone() for parameter in model.parameters()])


def train(kind, config):
    torch.manual_seed(0)
    model, gradients = kind(), Gradients()
    loader = DataLoader(TensorDataset(*torch.randint(VOCAB, (2, 12, LENGTH))), batch_size=4)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_steps=3, callbacks=[gradients], **quiet)
    report = config and fixkit.apply(trainer, {"report": False, **config})
    trainer.fit(model, loader)
    return (gradients.seen, model.state_dict(), torch.rand(())), report


@pytest.mark.parametrize("kind", [Demo, SmallGPT, HeadlessGPT])
def test_a_model(kind):
    expected, _ = train(kind, None)
    got, report = train(kind, {"loss": {"chunk_tokens": 8}})
    assert_close(got, expected)
    outcomes = [(f.setting, f.effect) for f in report.findings if f.status != "not_needed"]
    assert outcomes == [("loss.chunk_tokens", "same_result")]
    observed, _ = train(kind, {"loss": {"chunk_tokens": 8}, "mode": "observe"})
    assert_close(observed, expected, rtol=0, atol=0)
