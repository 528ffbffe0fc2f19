"""TRL drops the samples that do not fit in max_length, which can be all of them."""

import contextlib

import datasets
import pytest
import trl

import fixkit
from tests.hf import tiny
from tests.hf.test_causes import classifier

PROMPT = {"prompt": "w2 w3 w4 w5 w6 w7"}
PAIR = {**PROMPT, "chosen": " w8", "rejected": " w9"}
SAMPLES = {
    "SFT": {**PROMPT, "completion": " w8"},
    "DPO": PAIR,
    "KTO": {**PROMPT, "completion": " w8", "label": True},
    "Reward": PAIR,
}


def train(trainer):
    with contextlib.suppress(ValueError):  # Only a random sampler refuses an empty data set.
        trainer.train()
    return trainer.state.global_step


@pytest.mark.parametrize("kind", SAMPLES)
def test_every_prompt_fills_max_length(kind):
    def make(max_length):
        settings = tiny.settings(bf16=False, max_length=max_length, max_steps=1)
        return getattr(trl, f"{kind}Trainer")(
            classifier(1) if kind == "Reward" else tiny.llama(),
            **({"ref_model": tiny.llama()} if kind in ("DPO", "KTO") else {}),
            args=getattr(trl, f"{kind}Config")(**settings),
            train_dataset=datasets.Dataset.from_list([SAMPLES[kind]] * 4),
            processing_class=tiny.tokenizer(),
        )

    def warnings(trainer):
        report = fixkit.apply(trainer, {"report": False})
        train(trainer)
        return [finding.message for finding in report.findings if finding.status == "warning"]

    assert train(make(4)) == 0
    [cause] = warnings(make(4))
    assert f"{kind}Trainer dropped every sample" in cause
    assert "max_length=4" in cause
    assert warnings(healthy := make(16)) == []
    assert healthy.state.global_step == 1
