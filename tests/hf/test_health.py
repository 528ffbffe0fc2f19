"""What the steps of transformers' own models show: NaN behind a loss of 0, and T5's overflow."""

import math

import pytest
import torch
import transformers

import fixkit
from fixkit.testing import samples
from tests.hf import tiny


def test_the_trainer_logs_a_loss_of_zero_for_weights_that_are_all_nan():
    def trainer():
        model = samples.llama()
        for parameter in model.parameters():
            parameter.data.fill_(math.nan)
        args = {"logging_nan_inf_filter": True, "max_steps": 2}
        return tiny.trainer(model, args=args, train_dataset=samples.rows())

    assert trainer().train().training_loss == 0.0
    fixkit.apply(stopped := trainer(), {"report": False})
    with pytest.raises(fixkit.FixkitError, match=r"model\.embed_tokens\.weight") as caught:
        stopped.train()
    assert caught.value.topic == "non-finite initial weights"
    assert stopped.state.global_step == 0


@pytest.mark.parametrize("gain", [1, 1e5])
def test_the_first_module_of_t5_that_overflows_fp16_is_named(gain):
    torch.manual_seed(0)
    sizes = {"vocab_size": samples.VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, num_layers=2, decoder_start_token_id=0)
    )
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data *= gain
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)  # As on an accelerator.
    trainer = tiny.trainer(model, args={"max_steps": 2}, train_dataset=samples.rows())
    tiny.add_cpu_scaler(trainer.accelerator)
    trainer.accelerator.native_amp = False
    report = fixkit.apply(trainer, {"report": False})
    trainer.train()
    overflows = [f for f in report.findings if (f.fix, f.topic) == ("precision", "overflow")]
    assert [(f.status, f.setting) for f in overflows] == [("warning", "precision")] * (gain > 1)
    assert all(" encoder.block.1.layer.1.DenseReluDense.wo " in f.seen for f in overflows)
