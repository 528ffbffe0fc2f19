"""Each failure in the real Trainer, without and with fixkit.apply."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

import fixkit
from tests.hf import tiny


def learns(trainer):
    losses = tiny.outcome(trainer)[0]
    return losses.isfinite().all() and losses[-3:].mean() < losses[:3].mean()


def with_scaler(model, cls=transformers.Trainer, **args):
    trainer = tiny.trainer(model, cls, args={"fp16": True, "max_steps": 12, **args})
    tiny.add_cpu_scaler(trainer.accelerator)
    return trainer


def half_lora():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    return peft.get_peft_model(tiny.llama(), config).half()


@pytest.mark.parametrize("build", [lambda: tiny.llama().half(), half_lora], ids=["full", "LoRA"])
def test_fp16_weights_under_a_scaler(build):
    """The CPU needs a shim to get a scaler at all."""
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        with_scaler(build()).train()
    trainer = with_scaler(build())
    report = fixkit.apply(trainer, tiny.CHUNKED)
    trainer.train()
    assert learns(trainer)
    assert tiny.statuses(report)["precision"] == tiny.statuses(report)["loss"] == {"fixed"}
    for parameter in trainer.model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else torch.float16)


class OwnOptimizer(transformers.Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = self.optimizer or torch.optim.AdamW(self.model.lm_head.parameters(), 1e-2)
        return self.optimizer


@pytest.mark.parametrize("checkpoint", [True, "output/checkpoint-6"])
@pytest.mark.parametrize("cls", [transformers.Trainer, OwnOptimizer])
def test_an_upcast_run_resumes_exactly(cls, checkpoint):
    def build(**args):
        args.update(max_steps=10, adam_epsilon=1e-8)
        trainer = tiny.trainer(tiny.llama().half(), cls, args=args)
        fixkit.apply(trainer, tiny.CHUNKED)
        return trainer

    whole = build(save_strategy="steps", save_steps=6)
    whole.train()
    shutil.rmtree("output/checkpoint-10")
    resumed = build()
    resumed.train(checkpoint)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    body = torch.float16 if cls is OwnOptimizer else torch.float32
    assert whole.model.model.norm.weight.dtype == body


def test_a_trainer_that_only_evaluates_keeps_fp16():
    trainer = tiny.trainer(tiny.llama().half(), train_dataset=None)
    fixkit.apply(trainer)
    trainer.evaluate(tiny.rows(4))
    assert trainer.model.dtype == torch.float16


def on_meta():
    with torch.device("meta"):
        return tiny.llama(tie_word_embeddings=True)


def test_a_meta_model_is_loaded_before_the_trainer_is_built():
    unpatched = tiny.trainer(tiny.llama(tie_word_embeddings=True))
    unpatched.model.save_pretrained("weights")
    unpatched.train()
    with pytest.raises(NotImplementedError, match="meta tensor"):
        tiny.trainer(on_meta())

    model = on_meta()
    report = fixkit.apply(model, {"init": {"weights": "weights"}})
    trainer = tiny.trainer(model)
    fixkit.apply(trainer)
    trainer.train()
    fixkit.apply(trainer)  # Must not load over the trained weights.
    assert_close(tiny.outcome(trainer), tiny.outcome(unpatched), rtol=0, atol=0)
    assert tiny.statuses(report)["init"] == {"fixed"}


def test_a_resumed_or_reloaded_model_keeps_its_trained_weights():
    tiny.llama(seed=5).save_pretrained("base")
    config = {"init": {"weights": "base"}}
    first = tiny.trainer(tiny.llama(), args={"save_strategy": "steps", "save_steps": 3})
    fixkit.apply(first, config)
    first.train()

    resumed = tiny.trainer(tiny.llama())
    fixkit.apply(resumed, config)
    resumed.train("output/checkpoint-3")
    assert_close(resumed.model.state_dict(), first.model.state_dict())

    reloaded = transformers.LlamaForCausalLM.from_pretrained("output/checkpoint-6")
    report = fixkit.apply(tiny.trainer(reloaded, train_dataset=None), config)
    assert_close(reloaded.state_dict(), first.model.state_dict())
    assert tiny.statuses(report)["init"] == {"warning"}


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_samples_train_as_if_padded_by_hand(workers):
    def build(collator=None):
        args = {"dataloader_num_workers": workers}
        rows = tiny.rows(ragged=True)
        return tiny.trainer(tiny.llama(), args=args, data_collator=collator, train_dataset=rows)

    with pytest.raises(ValueError, match="expected sequence of length"):
        build().train()
    by_hand = build(transformers.DataCollatorForSeq2Seq(tiny.tokenizer()))
    by_hand.train()
    trainer = build()
    report = fixkit.apply(trainer, tiny.CHUNKED)
    trainer.train()
    tiny.assert_same_run(tiny.outcome(trainer), tiny.outcome(by_hand))
    assert tiny.statuses(report)["collate"] == {"fixed"}
    assert trainer.evaluate(tiny.rows(9, ragged=True))["eval_loss"] == pytest.approx(
        by_hand.evaluate(tiny.rows(9, ragged=True))["eval_loss"], rel=1e-5
    )


def test_with_no_pad_token_the_real_eos_is_learned_and_its_embedding_stays_trainable():
    def build(tokenizer):
        rows = [{"input_ids": row["input_ids"]} for row in tiny.rows(ragged=True)]
        return tiny.trainer(
            tiny.llama(pad_token_id=None),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows,
            processing_class=tokenizer,
        )

    def trains_eos(trainer):
        return ((next(iter(trainer.get_train_dataloader()))["labels"] == 1).sum(1) == 1).all()

    with pytest.raises(ValueError, match="padding token"):
        build(tiny.tokenizer(pad=False)).train()
    workaround = tiny.tokenizer(pad=False)
    workaround.pad_token = workaround.eos_token
    assert not trains_eos(build(workaround))

    trainer = build(tiny.tokenizer(pad=False))
    report = fixkit.apply(trainer)
    trainer.train()
    assert trains_eos(trainer)
    assert trainer.model.config.pad_token_id is None
    assert tiny.statuses(report)["tokenizer"] == tiny.statuses(report)["collate"] == {"fixed"}


def test_the_report_prints_once_and_is_written_as_json(capsys, tmp_path):
    trainer = tiny.trainer(tiny.llama().half())
    report = fixkit.apply(trainer, {"loss": {"chunk_tokens": 8}, "report": {"path": "r/r.json"}})
    assert "fixkit" not in capsys.readouterr().err
    trainer.train()
    trainer.evaluate(tiny.rows(4))
    printed = capsys.readouterr().err
    assert printed.count("fixkit report") == 1
    assert "fixkit update" not in printed
    assert json.loads((tmp_path / "r/r.json").read_text()) == report.to_dict()


def truncated(path):
    path.write_bytes(path.read_bytes()[:-40])
    return {"init": {"weights": path}}


def wrong_shape(path):
    save_file({**tiny.llama(seed=3).state_dict(), "model.norm.weight": torch.ones(3)}, path)
    return {"init": {"weights": path}}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (truncated, "model.safetensors"),
        (wrong_shape, "model.norm.weight"),
        (lambda path: {"init": {"weights": path}, "los": {}}, "'los'.*'loss'"),
        (lambda path: {"init": {"weights": path}, "loss": {"head": "lm_haed"}}, "lm_head"),
    ],
    ids=["truncated", "wrong shape", "typo", "wrong head"],
)
def test_bad_input_is_named_and_nothing_is_half_applied(spoil, cause, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(tiny.llama(seed=3).state_dict(), path)
    config = spoil(path)
    content = path.read_bytes()
    tokenizer = tiny.tokenizer(pad=False)
    trainer = tiny.trainer(tiny.llama().half(), processing_class=tokenizer)
    with pytest.raises(fixkit.FixkitError, match=cause):
        fixkit.apply(trainer, config)
    assert_close(trainer.model.state_dict(), tiny.llama().half().state_dict(), rtol=0, atol=0)
    assert tokenizer.pad_token is None
    assert not trainer.model.lm_head._forward_pre_hooks
    assert type(trainer) is transformers.Trainer
    assert fixkit.Session.of(trainer) is None
    assert path.read_bytes() == content


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("index", range(4))
def test_samples_with_different_keys_never_train(index, ragged):
    rows = tiny.rows(4, ragged)
    del rows[index]["labels"]
    trainer = tiny.trainer(tiny.llama(), train_dataset=rows)
    fixkit.apply(trainer)
    before = copy.deepcopy(trainer.model.state_dict())
    # The collator takes the first sample's keys. If it stacks those, the Trainer raises.
    error = fixkit.FixkitError if ragged else (fixkit.FixkitError, ValueError)
    with pytest.raises(error, match=r"'labels'|did not return a loss"):
        trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), before, rtol=0, atol=0)


def test_methods_assigned_on_the_instance_are_covered():
    def build(fixed):
        trainer = tiny.trainer(tiny.llama().half(), args={"optim": "sgd"})
        if fixed:
            fixkit.apply(trainer)
        rows, model = tiny.rows(ragged=fixed), trainer.model
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(
            rows, 4, collate_fn=transformers.default_data_collator
        )

        def create_optimizer(*_):
            trainer.optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
            return trainer.optimizer

        trainer.create_optimizer = create_optimizer
        return trainer

    for fixed in (False, True):
        trainer = build(fixed)
        trainer.train()
        assert learns(trainer) == fixed


class WithReference(transformers.Trainer):
    def __init__(self, model, **options):
        super(self.__class__, self).__init__(model, **options)
        self.reference = copy.deepcopy(model)

    def compute_loss(self, model, inputs, *args, **kwargs):
        gap = model(**inputs).logits - self.reference(**inputs).logits.detach()
        return super(self.__class__, self).compute_loss(model, inputs) + gap.square().mean()


def test_a_copied_reference_model_gets_the_same_weights_and_vocabulary():
    tiny.llama(seed=5).save_pretrained("base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    trainer = tiny.trainer(tiny.llama(), WithReference, processing_class=tokenizer)
    trainer.train_dataset[0]["labels"][-2] = tiny.VOCAB
    fixkit.apply(trainer, {"init": {"weights": "base"}})
    assert_close(trainer.reference.state_dict(), trainer.model.state_dict())
    assert trainer.model.lm_head.out_features == tiny.VOCAB + 1
    trainer.train()
    assert learns(trainer)
    assert type(tiny.trainer(tiny.llama(), type(trainer))) is WithReference
