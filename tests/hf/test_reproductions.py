"""If transformers no longer has a fault, drop its reproduction, patch and row in upstreaming.md."""

import contextlib
import functools

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

from examples.reproductions import in_hf
from examples.reproductions.in_hf import llama, patched, train
from fixkit_hf.trainer import patch_class
from tests import reproductions
from tests.reproductions import assert_close, gpt2, one_at_a_time, ragged, weights_after


class TestReproductions(reproductions.Reproductions):
    script, section, package = in_hf, "Hugging Face Trainer", "transformers"

    @contextlib.contextmanager
    def patch_classes(self):
        with reproductions.restoring(transformers.Trainer):
            patch_class(transformers.Trainer)
            yield


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    return peft.get_peft_model(llama(), config)


def cohere():
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 16, "intermediate_size": 32, "eos_token_id": 2}
    config = transformers.CohereConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.CohereForCausalLM(config)


class Mean(transformers.Trainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.model_accepts_loss_kwargs = False


@pytest.mark.parametrize(("build", "is_chunked"), [(gpt2, True), (lora, True), (cohere, False)])
def test_the_loss_patch_keeps_the_weights(build, is_chunked):
    samples = ragged([120] * 8, [1, 9, 120, 3, 1, 1, 60, 1])

    def run():
        train(build(), samples, per_device_train_batch_size=4, gradient_accumulation_steps=2)

    with reproductions.largest_saved() as sizes:
        actual = weights_after(run, patched("loss"))
    assert (max(sizes) < 4 * 119 * 512) == is_chunked
    assert_close(actual, weights_after(run))


def test_the_precision_patch_leaves_frozen_weights_and_runs_with_no_scaler():
    for fp16, dtype in ((True, torch.float32), (False, torch.float16)):
        model = gpt2().half()
        model.transformer.wpe.requires_grad_(False)
        with patched("precision"):
            train(model, ragged([8, 8]), fp16=fp16)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert (model.lm_head.weight.dtype, model.transformer.wpe.weight.dtype) == (
            dtype,
            torch.half,
        )


@pytest.mark.parametrize("build", [llama, gpt2])
def test_the_init_patch_trains_as_a_normal_load_does(build):
    with torch.device("meta"):
        model = build()
    with patched("init"):
        model.load_state_dict(build().state_dict())
    actual, expected = (
        weights_after(lambda m=m: train(m, ragged([9, 9]))) for m in (model, build())
    )
    assert torch.equal(actual, expected)


def test_the_tokenizer_patch_trains_on_eos_and_not_on_padding():
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(512)}, unk_token="w0"))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w2")
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=False)
    texts = [[5, 6, 2, 7, 8, 2], [9, 10, 2]]
    run = functools.partial(train, gpt2(), [{"input_ids": ids} for ids in texts], Mean)
    actual = weights_after(lambda: run(collator=collator), patched("tokenizer"))
    samples = [dict.fromkeys(("input_ids", "labels"), torch.tensor(ids)) for ids in texts]
    assert_close(actual, one_at_a_time(gpt2(), samples))


def test_the_collate_patch_equals_the_samples_one_at_a_time():
    samples = ragged([9, 4, 17], [3, 1, 5])
    run = functools.partial(train, gpt2(), samples, per_device_train_batch_size=3)
    assert_close(weights_after(run, patched("collate")), one_at_a_time(gpt2(), samples))


def test_the_collate_patch_leaves_a_classifiers_error():
    samples = [{**sample, "labels": torch.tensor(1)} for sample in ragged([9, 4])]
    with patched("collate"), pytest.raises(RuntimeError, match="equal size"):
        transformers.default_data_collator(samples)


def test_the_accumulation_patch_makes_a_short_update_one_batchs():
    samples = ragged([16] * 3, [0, 16, 12])  # The first label is never predicted.
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    run = functools.partial(train, gpt2(), samples, Mean, **settings)
    assert_close(weights_after(run, patched("accumulation")), one_at_a_time(gpt2(), samples))


def test_the_health_patch_stops_a_run_that_diverges_and_not_a_batch_with_no_labels():
    with patched("health"):
        assert train(llama(), ragged([8] * 2, [8] * 2), Mean, max_steps=3).state.global_step == 3
        with pytest.raises(FloatingPointError):
            train(llama(), ragged([8] * 2), max_steps=3, learning_rate=float("inf"))
