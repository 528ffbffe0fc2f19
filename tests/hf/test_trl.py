import datasets
import pytest
import transformers
import trl

import fixkit
from tests.hf import tiny


def sft_trainer(model):
    settings = tiny.settings(
        bf16=False, gradient_checkpointing=False, gradient_accumulation_steps=2
    )
    texts = [" ".join(f"w{i}" for i in row["input_ids"][:-1]) for row in tiny.rows(ragged=True)]
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(**settings),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        processing_class=tiny.tokenizer(),
    )


def test_sft_trainer_gives_the_unpatched_run_and_its_fused_head_is_reported():
    unpatched, fixed = sft_trainer(tiny.llama()), sft_trainer(tiny.llama())
    report = fixkit.apply(fixed, tiny.CHUNKED)
    for trainer in (unpatched, fixed):
        transformers.set_seed(0)
        trainer.train()
    tiny.assert_same_run(tiny.outcome(fixed), tiny.outcome(unpatched))
    if hasattr(trl.trainer.utils, "add_fused_lm_head"):
        assert [f.status for f in report.findings if f.topic == "lm_head"] == ["not_needed"]
    else:
        assert tiny.statuses(report)["loss"] == {"fixed"}


def test_sft_trainer_with_fp16_weights_under_a_scaler():
    """The CPU needs a shim to get a scaler at all."""
    unpatched, fixed = sft_trainer(tiny.llama().half()), sft_trainer(tiny.llama().half())
    for trainer in (unpatched, fixed):
        tiny.add_cpu_scaler(trainer.accelerator)
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        unpatched.train()
    fixkit.apply(fixed, tiny.CHUNKED)
    fixed.train()
    losses = tiny.outcome(fixed)[0]
    assert losses[-1] < losses[0]
