"""Trains with an HF Trainer without fixkit and with it, and compares all that the runs leave."""

import random

import numpy
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.testing import assert_close

import fixkit
from tests.hf import tiny

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CHUNKED = {"loss": {"chunk_tokens": 8}}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} <{{ m.role }}> {{ m.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)


def tokenizer(**more):
    marks = ["<user>", "<assistant>", "<image>"]
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>", *marks]
    vocabulary = [*special, *(f"w{i}" for i in range(64 - len(special)))]
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    roles = dict(zip(("pad", "bos", "eos", "unk", "mask"), special, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in roles.items()},
        **more,
    )


def words(start, count):
    return " ".join(f"w{(start + 5 * i) % 56}" for i in range(count))


def settings(**changes):
    defaults = {"max_steps": 3, "bf16": False, "dataloader_pin_memory": False}
    return tiny.settings(**{**defaults, **changes})


def train(build, config):
    """Return the logged losses and norms, the weights, the next random numbers, and the report."""
    transformers.set_seed(0)
    trainer = build()
    before = {name: value.clone() for name, value in trainer.model.named_parameters()}
    report = None if config is None else fixkit.apply(trainer, {"report": False, **config})
    trainer.train()
    losses, norms, _ = tiny.outcome(trainer)
    weights = {name: value.detach() for name, value in trainer.model.named_parameters()}
    assert losses.isfinite().all()
    assert any(not torch.equal(before[name], weights[name]) for name in before)
    draws = torch.rand(()).item(), numpy.random.rand(), random.random()
    return (losses, norms, weights), draws, report


def assert_no_harm(build, *, chunked=True):
    """By default and chunked, the result is the same to rounding, and observed, bit for bit."""
    expected, draws, _ = train(build, None)
    for config in [{}, *[CHUNKED] * chunked, {**CHUNKED, "mode": "observe"}]:
        got, next_draws, report = train(build, config)
        assert next_draws == draws
        fixed = [found for found in report.findings if found.status == "fixed"]
        if "mode" in config:
            assert_close(got, expected, rtol=0, atol=0)
            assert not fixed
        else:
            assert_close(got, expected, rtol=1e-4, atol=1e-5)
            assert [found.message for found in report.findings if found.status == "warning"] == []
            assert [found.message for found in fixed if found.effect != "same_result"] == []


def assert_exact_changes_nothing(build):
    """For a run that the default mode may correct."""
    expected, draws, _ = train(build, None)
    got, next_draws, report = train(build, {**CHUNKED, "mode": "exact"})
    assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert next_draws == draws
    assert report.summary["changed_result"] == []
