"""What differs between the releases of transformers, from 4.31 on."""

import json

import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close
from typer.testing import CliRunner

import fixkit
from fixkit.commands.cli import app
from fixkit.testing import Job, assert_same_weights, differ, samples
from tests.hf import driver, tiny


def test_a_healthy_lora_run_is_the_same_and_has_no_warning(caplog, monkeypatch):
    def build():
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(tiny.llama(), config)
        stack = transformers.default_data_collator
        return tiny.trainer(model, processing_class=tiny.tokenizer(pad=False), data_collator=stack)

    (unpatched := build()).train()
    fixed = build()
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    report = fixkit.apply(fixed, tiny.CHUNKED)
    fixed.train()
    tiny.assert_same_run(tiny.outcome(fixed), tiny.outcome(unpatched))
    assert tiny.statuses(report)["loss"] == {"fixed"}
    assert not tiny.warned_of(report)
    assert "not set yet" not in caplog.text  # Old tokenizers log that at each look at a token.
    assert fixed.evaluate(tiny.rows(8))["eval_loss"] == pytest.approx(
        unpatched.evaluate(tiny.rows(8))["eval_loss"]
    )


def train_on_whole_updates(updates):
    """Return the weights after one SGD step on each list of samples, as one batch."""
    model = samples.llama()
    optimizer = torch.optim.SGD(model.parameters(), Job.lr)
    for rows in updates:
        model(**samples.stack(rows)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_an_update_that_meets_the_end_of_an_epoch_is_token_weighted():
    rows = samples.rows(5)
    job = {"rows": rows, "batch_size": 1, "accumulate": 2, "steps": 4, "loss": samples.mean_loss}
    if tiny.RELEASE < (4, 46):  # The update goes on into the next epoch.
        updates = [rows[:2], rows[2:4], [rows[4], rows[0]], rows[1:3]]
    else:
        updates = [rows[:2], rows[2:4], rows[4:], rows[:2]]
    fixed = driver.train(Job(tiny.CHUNKED, **job))
    assert differ(driver.train(Job(**job)), fixed)
    assert_close(fixed.weights, train_on_whole_updates(updates), rtol=1e-4, atol=1e-5)


def test_an_epoch_that_is_shorter_than_an_update_is_token_weighted():
    rows = samples.rows(3)
    job = Job(tiny.CHUNKED, rows=rows, batch_size=1, accumulate=4, steps=1, loss=samples.mean_loss)
    assert_close(driver.train(job).weights, train_on_whole_updates([rows]), rtol=1e-4, atol=1e-5)


def test_packing_is_right_or_is_skipped_with_a_warning():
    def job(config=None):
        return Job(config, rows=samples.rows(ragged=True), collate_fn=samples.pad)

    fixed = driver.train(job({**tiny.CHUNKED, "collate": {"pack": True}}))
    assert_same_weights(fixed, driver.train(job()))
    assert "packing" in fixed.topics("collate", "warning" if tiny.RELEASE < (4, 37) else "fixed")


class OldSignatures(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        return samples.mean_loss(model, inputs)

    def training_step(self, model, inputs, *more):
        return super().training_step(model, inputs, *more)


@pytest.mark.parametrize("cls", [transformers.Trainer, OldSignatures])
def test_ragged_samples_train_as_padded_ones(cls):
    def build(collator):
        data = {"train_dataset": tiny.rows(ragged=True), "data_collator": collator}
        return tiny.trainer(tiny.llama(), cls, {"max_steps": 3}, **data)

    with pytest.raises(ValueError, match="expected sequence"):
        build(transformers.default_data_collator).train()
    (padded := build(transformers.DataCollatorForSeq2Seq(tiny.tokenizer()))).train()
    fixed = build(transformers.default_data_collator)
    fixkit.apply(fixed, tiny.CHUNKED)
    fixed.train()
    assert_close(fixed.model.state_dict(), padded.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("store", [list, datasets.Dataset.from_list])
def test_text_columns_reach_fixkits_collator(store):
    data = store([{"prompt": "w2 w3", "completion": " w4 w5"}] * 4)
    more = {"train_dataset": data, "data_collator": fixkit.Collator(tiny.tokenizer())}
    trainer = tiny.trainer(tiny.llama(), args={"max_steps": 1}, **more)
    fixkit.apply(trainer, tiny.CHUNKED)
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader(data)):
        assert next(iter(loader))["labels"][0].tolist() == [-100, -100, 4, 5, 1]


def test_a_collator_that_pads_gets_a_pad_token():
    def build(tokenizer):
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        data = {"train_dataset": tiny.rows(ragged=True), "data_collator": collator}
        return tiny.trainer(tiny.llama(), args={"max_steps": 2}, **data)

    with pytest.raises(ValueError, match="padding token"):
        build(tiny.tokenizer(pad=False)).train()
    (right := build(tiny.tokenizer())).train()
    fixed = build(tiny.tokenizer(pad=False))
    fixkit.apply(fixed, tiny.CHUNKED)
    fixed.train()
    tiny.assert_same_run(tiny.outcome(fixed), tiny.outcome(right))


def test_fp16_weights_under_the_default_optimizer_train_as_fp32_ones():
    def build(model):
        optim = transformers.TrainingArguments.optim  # 4.31 has an AdamW of its own.
        return tiny.trainer(model, args={"optim": optim, "adam_epsilon": 1e-8, "max_steps": 2})

    (right := build(tiny.llama().half().float())).train()
    fixed = build(tiny.llama().half())
    report = fixkit.apply(fixed, {"precision": {"exact_buffers": False}, "report": False})
    fixed.train()
    assert_close(fixed.model.state_dict(), right.model.state_dict())
    assert [f.status for f in report.findings if f.fix == "precision"] == ["fixed"]


@pytest.mark.parametrize("save", [torch.save, save_file], ids=["bin", "safetensors"])
def test_a_meta_model_is_loaded(save):
    right, ids = tiny.llama(), torch.arange(2, 12)[None]
    path = "model.safetensors" if save is save_file else "pytorch_model.bin"
    save(right.state_dict(), path)
    with torch.device("meta"):
        model = tiny.llama()
    fixkit.apply(model, {"init": {"weights": path}, "loss": False, "report": False})
    assert_close(model(ids).logits, right(ids).logits, rtol=0, atol=0)


def test_plan_and_doctor_build_the_model():
    def output(*arguments):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    tiny.llama().config.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    assert "not supported" not in output("doctor", "./model")
    options = ["--lora=2", "--checkpointing", "--memory=1GB", "--json"]
    assert json.loads(output("plan", "./model", *options))["fits"]
