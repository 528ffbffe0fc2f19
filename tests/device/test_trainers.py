"""HF Trainer and Lightning, with every fix, on the simulated accelerator."""

import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import fixkit
from tests.device import monitor
from tests.device.loop import CHUNKED, Model, assert_syncs, batch, mean_loss, outcomes, weights_of
from tests.device.loop import train as train_in_a_loop
from tests.device.simulator import DEVICE
from tests.hf import tiny

PACKED = {**CHUNKED, "collate": {"pack": True}}


@pytest.fixture(autouse=True)
def _accelerate_on_the_simulator(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class SyncLog:
    """Splits fixkit's syncs by microbatch."""

    def __init__(self, seen):
        self.seen, self.syncs = seen, []

    def end_microbatch(self, *_, **__):
        self.syncs.append(monitor.in_fixkit(self.seen))
        self.seen.clear()


def hf_run(config, model=None, *, steps=10, rows=None, tokenizer=None, collator=None):
    model = model or tiny.llama(num_hidden_layers=1)
    settings = {"use_cpu": False, "dataloader_pin_memory": False, "logging_steps": 100}
    trainer = tiny.trainer(
        model,
        args={**settings, "max_steps": steps, "gradient_accumulation_steps": 2},
        train_dataset=rows or tiny.rows(96),
        processing_class=tokenizer,
        data_collator=collator,
    )
    report = fixkit.apply(trainer, config) if config else None
    with monitor.as_on_mps(), monitor.counting_syncs() as seen:
        log, callback = SyncLog(seen), transformers.TrainerCallback()
        callback.on_substep_end = callback.on_step_end = log.end_microbatch
        trainer.add_callback(callback)
        trainer.train()
    assert str(model.device) == DEVICE
    return weights_of(model), report, log.syncs


def test_hf_trainer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<unused>"])  # The embeddings lack it, so fixkit looks out for it.
    ours, report, syncs = hf_run(CHUNKED, tokenizer=tokenizer)
    torch.testing.assert_close(ours, hf_run(None)[0], rtol=1e-4, atol=1e-5)
    assert outcomes(report, "fixed") == {("loss", "loss.chunk_tokens")}
    assert not outcomes(report, "warning")
    assert_syncs(syncs, 1)


def test_the_embeddings_grow_for_a_token_that_comes_late():
    tokenizer, rows = tiny.tokenizer(), tiny.rows(96)
    tokenizer.add_tokens(["<late>"])
    rows[5]["input_ids"][3] = tiny.VOCAB
    model = tiny.llama(num_hidden_layers=1).to(DEVICE)
    session = fixkit.Session(CHUNKED)
    session.fix(session.describe(model, training=True, tokenizer=tokenizer, datasets=[rows]))
    for row in [rows[0]] * 12 + [rows[5]]:
        assert len(model.get_input_embeddings().weight) == tiny.VOCAB
        model(torch.tensor([row["input_ids"]]).to(DEVICE))
    embeddings = model.get_input_embeddings().weight.cpu()
    torch.testing.assert_close(embeddings[-1], embeddings[:-1].mean(0))


def test_hf_trainer_pads_and_packs():
    rows, padding = (
        tiny.rows(96, ragged=True),
        transformers.DataCollatorForSeq2Seq(tiny.tokenizer()),
    )
    ours, report, syncs = hf_run(PACKED, rows=rows)
    unpatched = hf_run(None, rows=rows, collator=padding)[0]
    torch.testing.assert_close(ours, unpatched, rtol=1e-4, atol=1e-5)
    assert ("collate", "collate.pack") in outcomes(report, "fixed")
    # The mask and the labels; before an optimizer step, the check of the gradient at padding.
    assert_syncs(syncs, 3)
    assert max(map(len, syncs[10::2])) == 2


class Simulated(lightning.pytorch.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


class Module(lightning.LightningModule):
    def __init__(self, log):
        super().__init__()
        self.model, self.on_train_batch_end = Model(), log.end_microbatch

    def training_step(self, sample):
        assert str(sample[0].device) == DEVICE
        return mean_loss(self.model(sample[0]), sample[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def lightning_trainer(**options):
    return lightning.Trainer(
        strategy=lightning.pytorch.strategies.SingleDeviceStrategy(DEVICE, Simulated()),
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@pytest.mark.parametrize("config", [CHUNKED, {"report": False}], ids=["chunked", "not chunked"])
def test_lightning(config):
    trainer = lightning_trainer(accumulate_grad_batches=2)
    samples = [one for index in range(20) for one in zip(*batch(index, "cpu"), strict=True)]
    report = fixkit.apply(trainer, config)
    with monitor.as_on_mps(), monitor.counting_syncs() as seen:
        module = Module(log := SyncLog(seen))
        trainer.fit(module, torch.utils.data.DataLoader(samples, batch_size=3))
    one_batch = train_in_a_loop(Model(), config=None)
    torch.testing.assert_close(weights_of(module.model), one_batch.weights)
    assert ("loss", "loss.weigh_by_tokens") in outcomes(report, "fixed")
    assert not outcomes(report, "warning")
    assert_syncs(log.syncs, 1)


def test_lightning_runs_samples_that_do_not_stack_apart():
    ids, labels = batch(0, "cpu")
    samples = [(ids[row, :length], labels[row, :length]) for row, length in enumerate((8, 5, 3))]
    trainer, module = lightning_trainer(), Module(SyncLog([]))
    fixkit.apply(trainer, {"report": False})
    with monitor.as_on_mps():
        trainer.fit(module, torch.utils.data.DataLoader(samples, batch_size=3))
    plain, (ids, labels) = Model(), (torch.cat(part)[None] for part in zip(*samples, strict=True))
    mean_loss(plain(ids), labels).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(weights_of(module.model), weights_of(plain))
